import tomllib

import pytest
from msgspec.structs import replace

from clipcheck import known
from clipcheck.core.errors import InputError
from clipcheck.core.results import CauseRecord, CheckRecord, ImplRecord, Result, Run
from clipcheck.core.torch_versions import NEWEST_TRIED
from clipcheck.reports import terminal
from tests.conftest import ROOT

ENTRY = """
[[known]]
impl = "mine"
versions = ">=1,<2"
backend = "gloo"
cases = "planted/*/Linf/*"
features = ["sharded", "not nan"]
checks = ["logged"]
causes = "any"
reason = "Logged locally: ∞."
"""
IMPLS = {"mine": ImplRecord(version="1.5.dev3"), "other": ImplRecord()}
RUN = Run(versions={"torch": "2.13.0+cpu"}, backend="gloo", impls=IMPLS)
FAILURE = Result(
    id="planted/fsdp2/Linf/fp32/basic",
    impl="mine",
    suite="planted",
    layout="fsdp2",
    norm="inf",
    dtype="fp32",
    status="fail",
    failed=["logged"],
    features=["sharded"],
    checks={"logged": CheckRecord()},
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "known.toml").write_bytes(text.encode(encoding))
        return known.read_entries([tmp_path / "known.toml"])

    return read


def test_a_known_failure_keeps_its_status(read):
    marked = known.Matcher(read(ENTRY), RUN).mark(FAILURE)
    assert (marked.known, marked.status, marked.reason) == (True, "fail", "Logged locally: ∞.")


@pytest.mark.parametrize(
    "change",
    [
        {"failed": ["logged", "norm"]},
        {"status": "hang", "failed": []},
        {"impl": "other"},
        {"id": "planted/fsdp2/L2/fp32/basic"},
        {"features": []},
        {"features": ["sharded", "nan"]},
    ],
)
def test_an_entry_hides_no_other_fault(read, change):
    assert not known.Matcher(read(ENTRY), RUN).mark(replace(FAILURE, **change)).known


@pytest.mark.parametrize("change", [{"backend": "nccl"}, {"impls": {"mine": ImplRecord(version="2.0")}}])
def test_an_entry_holds_for_its_backend_and_versions_only(read, change):
    assert not known.Matcher(read(ENTRY), replace(RUN, **change)).mark(FAILURE).known


def test_an_entry_that_no_longer_fails_is_reported(read):
    matcher = known.Matcher(read(ENTRY), RUN)
    matcher.observe(replace(FAILURE, status="pass", failed=[]))
    assert [entry.count for entry in matcher.now_passing(lambda impl: [FAILURE.id])] == [1]
    matcher.observe(FAILURE)
    assert matcher.now_passing(lambda impl: [FAILURE.id]) == []


def test_a_pattern_passes_only_when_all_its_cases_were_run(read):
    matcher = known.Matcher(read(ENTRY) + read(ENTRY.replace("planted/*/Linf/*", FAILURE.id)), RUN)
    matcher.observe(replace(FAILURE, status="pass", failed=[]))
    passing = matcher.now_passing(lambda impl: [FAILURE.id, "planted/fsdp4/Linf/fp32/basic"])
    assert [entry.cases for entry in passing] == [FAILURE.id]


@pytest.mark.parametrize("change", [{"status": "error", "failed": []}, {"checks": {"logged": CheckRecord(error=9.0)}}])
def test_a_fault_that_another_one_hides_is_not_said_to_pass(read, change):
    matcher = known.Matcher(read(ENTRY + "errors = { logged = [0.1, 1] }"), RUN)
    matcher.observe(replace(FAILURE, id="planted/fsdp4/Linf/fp32/basic", status="pass", failed=[]))
    matcher.observe(replace(FAILURE, **change))
    assert matcher.now_passing(lambda impl: []) == []


def test_an_entry_without_causes_covers_nothing_and_its_replacement_does(read, tmp_path):
    failure = replace(FAILURE, causes=[CauseRecord(kind="local-logged")])
    matcher = known.Matcher(read(ENTRY.replace('causes = "any"', "")), RUN)
    matcher.observe(marked := matcher.mark(failure))
    (loose,) = matcher.loose()
    assert (marked.known, loose.file, loose.count) == (False, str(tmp_path / "known.toml"), 1)
    tight = known.Matcher(read(loose.replacement), RUN)
    assert tight.mark(failure).reason == "Logged locally: ∞."
    assert not tight.mark(replace(FAILURE, causes=[CauseRecord(kind="not-scaled")])).known


def test_torchs_version_does_not_stand_in_for_a_packages_unknown_one(read):
    run = replace(RUN, impls={"mine": ImplRecord(package="mine")})
    assert not known.Matcher(read(ENTRY.replace(">=1,<2", ">=2")), run).mark(FAILURE).known


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(ENTRY.replace("\n", "\r\n"), "utf-8-sig") == read(ENTRY)


def test_a_utf_16_file_is_refused_with_the_way_out(read):
    with pytest.raises(InputError, match=r"line 1, is not UTF-8.*Save the file as UTF-8"):
        read(ENTRY, "utf-16")


def test_a_file_in_another_encoding_is_refused_with_its_line(read):
    with pytest.raises(InputError, match="line 10, is not UTF-8"):
        read(ENTRY.replace("∞", "é"), "latin-1")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"mine"', "mine", "not valid TOML.*line 3"),
        ("[[known]]", "[known]", r"Expected `array`.*`\$.known`"),
        ("[[known]]", "[[knwon]]", "unknown field `knwon`"),
        ("[[known]]", "schema = 2\n[[known]]", "Upgrade"),
        ("checks", "check", "Did you mean 'checks'"),
        ('"logged"', '"loged"', "Did you mean 'logged'"),
        ('"sharded"', '"shards"', "unknown feature"),
        ('">=1,<2"', '"1.5"', "version range"),
        ('">=1,<2"', "1.5", r"Expected `str`.*`\$.versions`"),
        ('"gloo"', '"mpi"', "unknown backend"),
        ("reason", "#reason", "missing required field `reason`"),
        ('causes = "any"', 'causes = ["overflo"]', "Did you mean 'overflow'"),
        ('causes = "any"', "causes = []", "to cover every cause"),
        ('causes = "any"', 'causes = [{ exception = "KeyError" }]', "in a cause: .*missing required field `kind`"),
        ('causes = "any"', 'causes = [{ kind = "raises", exeption = "KeyError" }]', "Did you mean 'exception'"),
        ('causes = "any"', 'causes = [{ kind = "over-counted", factor = "2" }]', r"Expected `float.*`\$.factor`"),
        ('causes = "any"', 'causes = [{ kind = "over-counted", factor = nan }]', "as a number"),
        ('causes = "any"', 'causes = [{ kind = "raises", exception = " " }]', r"length >= 1.*`\$.exception`"),
        ('"mine"', "[]", r"length >= 1.*`\$.impl`"),
        ("reason", f"errors = {{ logged = [0, {10**400}] }}\nreason", "out of range"),
        ("reason", "factors = { logged = 2 }\nreason", r"Expected `array`.*`\$.factors"),
        ("reason", "factors = { logged = [2, 1] }\nreason", "its least and its most"),
        ("reason", "errors = { logged = [0, nan] }\nreason", "its least and its most"),
        ("reason", "errors = { norm = [0, 1] }\nreason", "unknown check in errors 'norm'"),
        ("reason", "seed = true\nreason", r"Expected `int.*`\$.seed`"),
        ("reason", 'file = "x"\nreason', "unknown key 'file'"),
    ],
)
def test_broken_files_name_their_cause(read, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(ENTRY.replace(old, new))


def test_the_shipped_files_are_valid():
    assert known.read_entries(known.shipped())


def shipped_reasons(torch):
    run = Run(versions={"torch": torch}, backend="gloo", impls={"torch": ImplRecord(version=torch)})
    return {entry.reason for entry in known.read_shipped() if entry.applies_to(run, "torch")}


@pytest.mark.parametrize("torch", ["2.17.0", "2.17.0.dev20261220+cu130", "2.19.0a0+b4e4ee81d3.nv27.04", "3.0.0"])
def test_what_is_not_known_to_be_fixed_stays_known_on_a_newer_torch(torch):
    assert shipped_reasons(torch) >= shipped_reasons(f"{NEWEST_TRIED}.0") != set()
    assert "newer than any" in terminal.header(Run(versions={"clipcheck": "0", "torch": torch}))[-1]


def test_a_build_from_before_a_release_may_lack_its_fixes():
    assert shipped_reasons("2.10.0a0+b4e4ee81d3.nv25.12") == shipped_reasons("2.9.1") | shipped_reasons("2.10.0")
    assert not shipped_reasons("2.10.0") >= shipped_reasons("2.9.1")


def test_the_lost_nan_is_known_on_every_backend_that_loses_it():
    """NCCL's MAX drops a NaN from any rank, and gloo's only from some, so two trainers lose it on NCCL alone."""
    entries = [entry for entry in known.read_shipped() if "drops NaN" in entry.reason]
    limited = {(entry.impl, entry.backend) for entry in entries if entry.backend}
    assert limited == {(("fsdp1-flat",), "nccl"), (("accelerate-fsdp1-trainable",), "nccl")}


def test_the_matrix_has_every_minor_version_up_to_the_newest_tried():
    tried = {path.stem.split(".")[1] for path in (ROOT / "matrix/environments").glob("torch-2.*.toml")}
    assert tried == {str(minor) for minor in range(9, int(NEWEST_TRIED.split(".")[1]) + 1)}
    assert len(terminal.header(Run(versions={"clipcheck": "0", "torch": f"{NEWEST_TRIED}.1+cu130"}))) == 2


def test_a_file_of_schema_1_opens_whole():
    path = ROOT / "tests/formats/known-1.toml"
    (entry,), (kept,) = known.read_entries([path]), tomllib.loads(path.read_text())["known"]
    filled = {key: value for key, value in vars(entry).items() if value and key not in ("file", "is_loose")}
    assert {key: list(value) if isinstance(value, tuple) else value for key, value in filled.items()} == kept
