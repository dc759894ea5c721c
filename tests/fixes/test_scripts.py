"""A job gets a fix in its own terms, with a file and a line. Typed into the script, it turns the verdict green."""

import shutil
from typing import NamedTuple

import pytest

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Divisor, OtherWeight
from clipcheck.core.scripts import Call, Script
from clipcheck.reports.cause_text import fixes
from clipcheck.reports.cause_text.fix_text import Fix
from tests import warm_jobs
from tests.conftest import ROOT
from tests.fixes.test_catalogue import METHODS, fix_of

WRAP, PASS, CLIP, STEP, CLEAR = (
    "model = DistributedDataParallel(plain)",
    "with contextlib.nullcontext():",
    "torch.nn.utils.clip_grad_norm_(weights, 0.1)",
    "    optimizer.step()",
    "optimizer.zero_grad()",
)
LOSS = "next_token_loss(model, microbatch) / MICROBATCHES"
AFTER_PASS = 'print(f"step {step}, microbatch {number}")'
FSDP2 = {WRAP: "model = plain\nfor part in (*plain.blocks, plain): torch.distributed.fsdp.fully_shard(part, mesh=mesh)"}
FSDP1 = {WRAP: "model = torch.distributed.fsdp.FullyShardedDataParallel(plain, device_id=torch.device('cpu'))"}
AVERAGE = "for weight in weights: dist.all_reduce(weight.grad.div_(ranks))"
BY_HAND = {WRAP: "model = plain", CLIP: f"{AVERAGE}\n    {CLIP}"}
OWN_CLIP = (
    "norm = sum(weight.grad.square().sum().to_local() for weight in weights).sqrt()\n"
    "    for weight in weights: weight.grad.to_local().mul_((0.1 / (norm + 1e-6)).clamp(max=1))"
)
MUON = "for g in (w.grad for w in weights if w.ndim == 2): g.copy_(torch.matmul(*torch.linalg.svd(g, False)[::2]))"
SHARDED_MUON = (
    "for grad in (w.grad for w in weights if w.ndim == 2):\n        grad.to_local().copy_(orthogonal(grad.to_local()))"
)
ORTHOGONAL = {
    "MICROBATCHES = 2": "MICROBATCHES = 2\n"
    "def orthogonal(x): return x @ (x.T @ x + 1e-3 * torch.eye(x.shape[1])).inverse()"
}
TP = {
    'mesh_dim_names=("dp",)': 'mesh_dim_names=("tp",)',
    "text.chunk(ranks)[rank]": "text",
    "MICROBATCHES = 2": "MICROBATCHES = 2\nfrom torch.distributed.tensor import *\n"
    "from torch.distributed.tensor.parallel import *",
}
SPLIT_SEQUENCE = TP | {
    WRAP: """model = plain
plan = {
    "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    "blocks.0.norm": SequenceParallel(),
    "blocks.*.mlp.0": ColwiseParallel(input_layouts=Shard(1)),
    "blocks.*.mlp.2": RowwiseParallel(output_layouts=Shard(1)),
}
parallelize_module(model, mesh, plan)""",
    "lr=0.1)": "lr=0.1, foreach=False)",
    CLIP: "pass",
}
SPLIT_BY_HAND = TP | {
    WRAP: """model = plain
from plain_model import SumInBackward, SumInForward
for block in plain.blocks:
    up, _, down = block.mlp
    up.weight, up.bias = (torch.nn.Parameter(w.chunk(ranks)[rank].clone()) for w in (up.weight, up.bias))
    down.weight, down.bias = torch.nn.Parameter(down.weight.chunk(ranks, 1)[rank].clone()), None
    down.register_forward_hook(lambda _, __, y: SumInForward.apply(y, dist.group.WORLD))
for block in plain.blocks[:1]:
    block.mlp[0].register_forward_pre_hook(lambda _, x: SumInBackward.apply(x[0], dist.group.WORLD))""",
    CLIP: "pass",
}
UNEVEN = {
    LOSS: "entropy(microbatch, reduction='mean') / MICROBATCHES",
    "MICROBATCHES = 2": """MICROBATCHES = 2
def labels_of(text): return text[:, 1:].masked_fill(torch.arange(12) > text[:, :1] % 12, -100).flatten()
def entropy(text, **how):
    return torch.nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), labels_of(text), **how)""",
}


class Story(NamedTuple):
    fix: Fix
    quoted: str
    """The fix must have these words, and `mend` does what they say."""
    fault: dict
    mend: dict
    reference: dict | None = None
    """The edits that make the reference, for a fault that needs one."""


STORIES = [
    Story(
        Fix.SYNC_WITH_DDP,
        "outside `no_sync()`",
        {PASS: "with model.no_sync():"},
        {"model.no_sync()": "model.no_sync() if number < MICROBATCHES else contextlib.nullcontext()"},
    ),
    Story(
        Fix.ADD_TO_TP_PLAN,
        "Add `blocks.1.norm` to the TP plan as `SequenceParallel()`",
        SPLIT_SEQUENCE,
        {"plan = {": "plan = {'blocks.1.norm': SequenceParallel(),"},
        {CLIP: "pass"},
    ),
    Story(
        Fix.EXPERTS_DIVIDE_FACTOR,
        "`set_gradient_divide_factor(n)`",
        FSDP2
        | {
            "weights = ": "plain.blocks[0].set_force_sum_reduction_for_comms(True)\n"
            "plain.blocks[0].set_gradient_divide_factor(1)\nweights = "
        },
        {"weights = ": "plain.blocks[0].set_gradient_divide_factor(ranks)\nweights = "},
    ),
    Story(Fix.CLIP_DTENSORS, "`.full_tensor()`", FSDP2 | {CLIP: OWN_CLIP}, {"sum().to_local()": "sum().full_tensor()"}),
    Story(Fix.CLIP_WITH_FSDP1, "`model.clip_grad_norm_(max_norm)`", FSDP1, {CLIP: "model.clip_grad_norm_(0.1)"}),
    Story(
        Fix.SYNC_WITH_FSDP2,
        "under `fully_shard`",
        {
            WRAP: "model = plain\nfor part in plain.blocks: torch.distributed.fsdp.fully_shard(part, mesh=mesh)",
            CLIP: "pass",
            "lr=0.1)": "lr=0.1, foreach=False)",
        },
        {"weights = ": "torch.distributed.fsdp.fully_shard(plain, mesh=mesh)\nweights = "},
    ),
    Story(Fix.ALL_REDUCE, "`dist.all_reduce`", {WRAP: "model = plain"}, {CLIP: f"{AVERAGE}\n    {CLIP}"}),
    Story(Fix.CLEAR_EVERY_STEP, "`optimizer.zero_grad()`", {CLEAR: "pass"}, {STEP: f"{STEP}\n    {CLEAR}"}),
    Story(Fix.CLEAR_ONCE, "once a step", {PASS: f"{CLEAR}\n        {PASS}"}, {f"{CLEAR}\n        {PASS}": PASS}),
    Story(Fix.CLIP_LAST, "after the last backward pass", {AFTER_PASS: CLIP}, {f"        {CLIP}\n": ""}),
    Story(
        Fix.CLIP_BEFORE_STEP,
        "before `optimizer.step()`",
        {f"    {CLIP}\n{STEP}": f"{STEP}\n    {CLIP}"},
        {f"{STEP}\n    {CLIP}": f"    {CLIP}\n{STEP}"},
    ),
    Story(
        Fix.DIVIDE_BY_TOKENS,
        '`reduction="sum"`',
        UNEVEN,
        {"reduction='mean') / MICROBATCHES": "reduction='sum') / (labels_of(text) >= 0).sum() * ranks"},
    ),
    Story(
        Fix.REDUCE_ONCE,
        "after the last backward pass",
        {WRAP: "model = plain", AFTER_PASS: "for weight in weights: dist.all_reduce(weight.grad)"},
        {"        for weight in weights: dist.all_reduce(weight.grad)": f"    {AVERAGE}"},
    ),
    Story(
        Fix.WEIGH_ALIKE,
        "scale no gradient between",
        BY_HAND
        | {
            "MICROBATCHES = 2": "MICROBATCHES = 4",
            AFTER_PASS: "for weight in weights * (number == 1): weight.grad.mul_(2)",
        },
        {"weight.grad.mul_(2)": "pass"},
    ),
    Story(
        Fix.CLIP_THEN_TRANSFORM,
        "Clip the gradients first",
        {CLIP: f"{MUON}\n    {CLIP}"},
        {
            f"{MUON}\n    {CLIP}": CLIP,
            "optimizer = torch.optim.SGD(weights": "optimizer = torch.optim.Muon([w for w in weights if w.ndim == 2]",
            "weights = list(model.parameters())": "weights = [w for w in model.parameters() if w.ndim == 2]",
            WRAP: f"for w in plain.parameters(): w.requires_grad_(w.ndim == 2)\n{WRAP}",
        },
    ),
    Story(
        Fix.START_ALIKE,
        "Seed all ranks alike",
        BY_HAND | {"manual_seed(0)": "manual_seed(rank)"},
        {"manual_seed(rank)": "manual_seed(1)"},
        {},
    ),
    Story(
        Fix.SYNC_EVERY_STEP,
        "in every step",
        BY_HAND | {"in weights: dist": "in weights * (step < 9): dist"},
        {" * (step < 9)": ""},
    ),
    Story(
        Fix.SUM_THE_INPUT,
        "the input of `blocks.1.mlp.0`",
        SPLIT_BY_HAND,
        {"plain.blocks[:1]": "plain.blocks"},
        SPLIT_BY_HAND,
    ),
    Story(
        Fix.DIVIDE_EVERY_TERM,
        "auxiliary ones too",
        {LOSS: f"{LOSS} + plain.head.weight.square().mean()"},
        {".square().mean()": ".square().mean() / MICROBATCHES"},
        {LOSS: f"{LOSS} + plain.head.weight.square().mean()", "MICROBATCHES = 2": "MICROBATCHES = 1"},
    ),
    Story(
        Fix.REMOVE_THE_FACTOR, "a factor of 7", {LOSS: f"7 * {LOSS}"}, {"loss.backward()": "(loss / 7).backward()"}, {}
    ),
    Story(
        Fix.DIVIDE_EXPERTS,
        "by the number of all data-parallel ranks",
        BY_HAND | {"div_(ranks)": "div_(1 if weight is plain.head.weight else ranks)"},
        {f"    {CLIP}": f"    plain.head.weight.grad.div_(ranks)\n    {CLIP}"},
    ),
    Story(
        Fix.SAME_CLIP,
        "the reference's `max_norm`",
        {"weights, 0.1)": "weights, 0.05)"},
        {"weights, 0.05)": "weights, 0.1)"},
        {},
    ),
    Story(
        Fix.TRANSFORM_WHOLE,
        "`.full_tensor()`",
        FSDP2 | ORTHOGONAL | {CLIP: SHARDED_MUON},
        {"orthogonal(grad.to_local())": "orthogonal(grad.full_tensor()).chunk(ranks)[rank]"},
        FSDP2 | ORTHOGONAL | {CLIP: SHARDED_MUON},
    ),
    Story(
        Fix.SAME_UPDATE,
        "average the gradients over the ranks once",
        {
            WRAP: """model = plain
class Reducing(torch.optim.SGD):
    def step(self):
        for weight in weights:
            dist.all_reduce(weight.grad)
            weight.data.add_(weight.grad, alpha=-0.1)""",
            "= torch.optim.SGD(": "= Reducing(",
            CLIP: "pass",
        },
        {"all_reduce(weight.grad)": "all_reduce(weight.grad.div_(ranks))"},
        {CLIP: "pass"},
    ),
    Story(
        Fix.SAME_MASKS,
        "the same `torch.manual_seed`",
        TP | {WRAP: "model = plain\nplain.blocks.append(torch.nn.Dropout())\ntorch.manual_seed(rank)"},
        {"manual_seed(rank)": "manual_seed(1)"},
        {},
    ),
]
IN_THE_LINE = {Call.BACKWARD: ("backward",), Call.CLIP: ("clip_grad_norm_", "norm = "), Call.STEP: ("optimizer.step",)}


def edited(source, edits):
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    return source


def judged(folder, story, source):
    (folder / "train.py").write_text(source)
    job = warm_jobs.warm_job(folder / "train.py", 2)
    if story.fix is Fix.SYNC_EVERY_STEP:
        return warm_jobs.clipcheck(folder / "report", "record", "--", *job)
    if story.reference is None:
        return warm_jobs.check(folder / "report", job)
    return warm_jobs.parity(folder / "report", warm_jobs.warm_job(folder / "reference.py", 1), job)


@pytest.mark.ranks
@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.fix.name)
def test_the_fix_turns_the_verdict_green(tmp_path, story):
    for module in ("language_model.py", "plain_model.py"):
        shutil.copy(ROOT / "tests/jobs" / module, tmp_path)
    right = (ROOT / "tests/jobs/editable.py").read_text().replace("import torch\n", "import torch.distributed.fsdp\n")
    (tmp_path / "reference.py").write_text(edited(right, story.reference or {}))
    wrong = edited(right, story.fault)

    red = judged(tmp_path, story, wrong)
    assert red.code == 1, red.output
    cause = red.result["causes"][0]
    assert (fix_of(cause["fix"]), story.quoted in cause["fix"]) == (story.fix, True), red.output
    assert f"Fix: {cause['fix']}" in red.output and cause["site"] in red.output
    line = wrong.splitlines()[int(cause["site"].rstrip(".").rpartition("train.py:")[2]) - 1]
    assert any(words in line for words in IN_THE_LINE[story.fix.call]), cause["site"]

    green = judged(tmp_path, story, edited(wrong, story.mend))
    assert green.code == 0, green.output


def test_a_factor_that_fits_an_axis_and_the_microbatches_gets_both_fixes():
    matches = ((Divisor("axis", 2, "dp"),), (Divisor("microbatches", 2),))
    cause = Cause(CauseKind.GRADIENT_FACTOR, axes=("dp",), factor=0.5, evidence=OtherWeight(matches))
    words = fixes.fix_words(cause, Script())
    assert fix_of(words) is Fix.AVERAGE_ONCE and words.endswith(Fix.DIVIDE_BY_MICROBATCHES.template)


def test_every_fix_is_applied_somewhere():
    """Megatron's is applied in tests/jobs/frameworks.py. The last three suggest no one change."""
    others = {Fix.MARK_SEQUENCE_PARALLEL, Fix.SEE_THE_STACK, Fix.DROP_BITWISE, Fix.NARROW_DOWN}
    assert set(Fix) == {*METHODS, *(story.fix for story in STORIES), *others}


@pytest.mark.parametrize("kind", CauseKind)
def test_every_cause_has_a_fix_even_without_evidence(kind):
    words = fixes.fix_words(Cause(kind, ("layers.0.norm.weight",), axes=("tp",), factor=2.0), Script())
    assert fix_of(words) and "{" not in words
