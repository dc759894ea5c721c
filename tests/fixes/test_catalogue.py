"""The fix that each fault of the catalogue gets turns its case green.

Each decision of the right clipper and trainer is a method. A fix is applied by putting right the methods that it speaks
of, and no others. So a fix that points at the wrong place leaves the fault in.
"""

import re

import pytest

from clipcheck.faults import catalogue
from clipcheck.reports.cause_text.fix_text import Fix
from tests.conftest import CPU, SIM

FAULTS = catalogue()
METHODS = {
    Fix.COUNT_COPIES_ONCE: "shard_groups clip",
    Fix.COUNT_TIED_ONCE: "counts",
    Fix.SUM_NOT_AVERAGE: "reduce",
    Fix.COUNT_EACH_ONCE: "shard_groups clip",
    Fix.GIVE_ALL: "select counts clip",
    Fix.COUNT_ON_EVERY_RANK: "values power shard_groups",
    Fix.REDUCE_THE_NORM: "shard_groups clip",
    Fix.REDUCE_OVER_STAGES: "across_stages",
    Fix.RIGHT_REDUCE_OP: "reduce across_stages",
    Fix.ADD_PARTIALS_FIRST: "values shard_groups",
    Fix.NORM_FORMULA: "order power root setup",
    Fix.KEEP_NO_STATE: "power root norm shard_groups",
    Fix.USE_THIS_NORM: "clip",
    Fix.WIDEN: "values power combine root coefficient clip",
    Fix.LOG_THE_WHOLE: "logged",
    Fix.RETURN_THE_NORM: "clip",
    Fix.ONE_ORDER: "combine reduce",
    Fix.KEEP_NAN: "combine reduce root",
    Fix.RAISE_TOGETHER: "clip",
    Fix.HANDLE_THE_INPUT: "values power",
    Fix.COEFFICIENT_FORMULA: "coefficient root clip",
    Fix.SCALE_ALL: "select scale clip",
    Fix.CLIP_BEFORE_STEP: "step",
    Fix.ONLY_SCALE: "scale norm root",
    Fix.CLEAR_EVERY_STEP: "update skip",
    Fix.CLEAR_ONCE: "syncing",
    Fix.DIVIDE_BY_MICROBATCHES: "loss stage_loss",
    Fix.DIVIDE_BY_THIS_WINDOW: "loss",
    Fix.EXPERTS_DIVIDE_FACTOR: "divide_experts",
    Fix.AVERAGE_OVER_RANKS: "loss",
    Fix.AVERAGE_ONCE: "loss",
    Fix.SCALE_AND_UNSCALE: "loss unscale overflowed",
    Fix.SUM_TERMS: "sum_partial",
    Fix.SYNC_WITH_DDP: "syncing",
    Fix.SUM_TIED: "sum_tied",
    Fix.REDUCE_EXPERTS_APART: "synchronise",
    Fix.DIVIDE_BY_TOKENS: "loss",
    Fix.SUM_IN_FP32: "setup syncing",
    Fix.DIVIDE_FIRST: "expert_divide",
    Fix.FREEZE_AGAIN: "setup synchronise",
    Fix.KEEP_IN_GRAPH: "setup wrap",
    Fix.CLIP_LAST: "step",
    Fix.SKIP_TOGETHER: "step overflowed is_nonfinite",
    Fix.SKIP_WITHOUT_TRACE: "skip",
    Fix.STEP_ON_ZEROS: "is_nonfinite",
    Fix.BACK_OFF: "setup",
    Fix.SKIP_EMPTY: "values",
    Fix.JOIN_ALWAYS: "select norm",
    Fix.SAME_COLLECTIVE: "across_stages",
    Fix.ON_THE_DEVICE: "combine reduce",
    Fix.CONTIGUOUS: "across_stages",
}


def fix_of(words):
    """Return the fix whose template gives these words."""
    patterns = {fix: re.sub(r"\\\{\w+\\\}", ".*", re.escape(fix.template)) for fix in Fix}
    (fix,) = [fix for fix, pattern in patterns.items() if re.fullmatch(pattern, words.partition(" Otherwise: ")[0])]
    return fix


def methods_for(result):
    fix = fix_of(result.causes[0].fix)
    if fix is Fix.SEE_THE_STACK:
        stack = next(rank.stack for rank in result.ranks if rank.state == "raised")
        return re.findall(r'/faults/\w+\.py", line \d+, in (\w+)', stack)[-1:]
    return METHODS[fix].split()


@pytest.mark.parametrize("name", FAULTS)
def test_the_fix_turns_the_case_green(lab, run_fault, name):
    case, target = FAULTS[name].shown_by, SIM if FAULTS[name].device == "sim" else CPU
    wrong = run_fault(name)
    mended = "__".join([name.replace("-", "_"), *methods_for(wrong)])
    assert lab.run(f"tests.fixes.mended:{mended}", case, target).status == "pass", wrong.causes[0]


def test_putting_another_place_right_leaves_the_case_red(lab):
    mended = "__".join(["summed_over_replicas", *METHODS[Fix.NORM_FORMULA].split()])
    assert lab.run(f"tests.fixes.mended:{mended}", FAULTS["summed-over-replicas"].shown_by).cause == "over-counted"
