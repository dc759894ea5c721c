"""A shipped known failure names its fault, and so hides no other."""

import pytest

from clipcheck import known
from clipcheck.core.results import CauseRecord, ImplRecord, Result, Run

MIXED_MESHES = "All operands in aten.stack.default must have the same mesh"


def test_entries_name_their_causes_and_errors_their_exception_and_message():
    entries = known.read_shipped()
    assert [entry.reason for entry in entries if not entry.causes] == []
    raising = [entry for entry in entries if any(cause.kind == "raises" for cause in entry.causes)]
    assert raising
    assert [e.reason for e in raising if not e.message or not all(cause.exception for cause in e.causes)] == []


@pytest.mark.parametrize(
    ("exception", "message", "features", "is_known"),
    [
        ("RuntimeError", MIXED_MESHES, ["several-meshes"], True),
        ("RuntimeError", MIXED_MESHES, ["sharded"], False),
        ("RuntimeError", "out of memory", ["several-meshes"], False),
        ("NameError", MIXED_MESHES, ["several-meshes"], False),
    ],
)
def test_torchs_error_on_mixed_meshes_hides_no_other_error(exception, message, features, is_known):
    run = Run(versions={"torch": "2.13.0"}, backend="gloo", impls={"torch": ImplRecord(version="2.13.0")})
    result = Result(
        id="planted/fsdp4-ep2/L2/fp32/basic",
        impl="torch",
        suite="planted",
        layout="fsdp4-ep2",
        norm="2",
        dtype="fp32",
        status="error",
        features=features,
        trouble=f"ranks 0-3 raised {exception}: {message}",
        causes=[CauseRecord(kind="raises", exception=exception)],
    )
    assert known.Matcher(known.read_shipped(), run).mark(result).known == is_known
