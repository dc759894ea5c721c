"""The causes of an error, a hang or a crash."""

import dataclasses
import pickle

import pytest

from clipcheck.core.geometry import shard
from clipcheck.core.observation import ALLOWED_RAISE
from clipcheck.core.rank_states import CollectiveMismatch, RanksFailed, RankState, raised_state
from clipcheck.diagnosis import diagnose_failure, set_order
from clipcheck.reports.cause_text import detail, sentence
from tests.numpy_ranks.numpy_prober import lay_out

GRID = (("fsdp", 2),)
WAITS, RETURNED = RankState(0, "waiting", "in all_reduce"), RankState(1, "returned")
EVEN, ONE_ROW = (lay_out(GRID, "w", (rows, 3), fsdp=shard(0)) for rows in (2, 1))
ONLY_ON_0 = dataclasses.replace(EVEN, name="v", live=frozenset({0}))


def cause_of(*states, params=()):
    (cause,) = diagnose_failure(RanksFailed("error", states), params)
    assert pickle.loads(pickle.dumps(cause)) == cause
    return cause


def raised(text, kind=RuntimeError):
    return raised_state(1, kind(text))


@pytest.mark.parametrize(
    ("state", "kind", "exception", "ranks", "words", "expected_detail"),
    [
        (
            raised("bad size 12 (of 3)", ValueError),
            "raises",
            "ValueError",
            (1,),
            "Rank 1 raised",
            "ValueError: bad size",
        ),
        (RankState(1, "died", "of SIGSEGV"), "crash", "", (1,), "Rank 1 died of SIGSEGV", "of SIGSEGV"),
        (RankState(1, "running", "in clip"), "stuck", "", (1,), "Rank 1 running in clip", "in clip"),
        (RETURNED, "deadlock", "", (1,), "Rank 0 waiting in all_reduce; rank 1 returned.", "in all_reduce"),
        (RankState(1, "returned", output=ALLOWED_RAISE), "raises-unevenly", "", (1,), "Only rank 1 raised", ""),
        (RankState(1, "died", output="op.preamble.length <= op.nbytes"), "mismatched-collective", "", (), "gloo", ""),
        (raised("fp32 and bf16", CollectiveMismatch), "mismatched-collective", "", (), ": fp32 and bf16. Under", ""),
        (
            raised("No backend type associated with device type cpu"),
            "wrong-device",
            "RuntimeError",
            (1,),
            "NCCL group: rank 1 raised",
            "A CPU tensor is passed to a collective on an NCCL group",
        ),
        (
            raised("Expected all tensors to be on the same device, but"),
            "wrong-device",
            "RuntimeError",
            (1,),
            "mixes",
            "One operation mixes CPU and GPU tensors",
        ),
        (
            raised("Tensors must be contiguous", ValueError),
            "non-contiguous-collective",
            "ValueError",
            (1,),
            "not contiguous",
            "A tensor that is not contiguous is passed to an NCCL collective",
        ),
    ],
)
def test_each_ending_has_its_cause(state, kind, exception, ranks, words, expected_detail):
    cause = cause_of(WAITS, state)
    assert (cause.kind, cause.exception, cause.ranks, detail(cause)) == (kind, exception, ranks, expected_detail)
    assert words in sentence(cause)


@pytest.mark.parametrize(("message", "ending"), [("no", "no."), ("no.", "no."), ("no!", "no!")])
def test_a_quoted_message_ends_its_sentence_once(message, ending):
    assert sentence(cause_of(raised(message))).endswith(f"RuntimeError: {ending}")


def test_ranks_that_all_returned_were_left_unusable():
    assert cause_of(RankState(0, "returned"), RETURNED).kind == "damage"


@pytest.mark.parametrize(
    ("params", "ending"),
    [
        ([ONLY_ON_0], "Only rank 1 came with no gradients."),
        ([ONE_ROW], "Only rank 1 came with an empty shard."),
        ([EVEN, ONLY_ON_0], "Only rank 1 came with a gradient missing."),
        ([EVEN], "rank 1 returned."),
        ([], "rank 1 returned."),
    ],
)
def test_what_sets_ranks_apart_is_named_only_if_it_does(params, ending):
    assert sentence(cause_of(WAITS, RETURNED, params=params)).endswith(ending)


def test_set_order_cites_its_symptom():
    symptom = cause_of(WAITS, raised("timed out"))
    assert (set_order(symptom).kind, set_order(symptom).exception) == ("set-order", "RuntimeError")
    assert sentence(set_order(symptom)) == f"{sentence(set_order(None))} {sentence(symptom)}"


def test_the_detail_of_an_error_holds_no_address_and_no_temporary_path():
    texts = ["no <Group at 0x7fab12cd> in /tmp/tmpab_c/store", "no <Group at 0x55de90fe> in /var/tmp/tmpxyz/store"]
    assert {detail(cause_of(raised(text))) for text in texts} == {"RuntimeError: no <Group at > in"}
