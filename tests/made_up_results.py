"""Results of cases that never ran, with the judge's own figures. They need no ranks."""

import math
import random

import numpy as np
from msgspec.structs import replace

from clipcheck.core.floats import round_to
from clipcheck.core.param_layout import RankLayout
from clipcheck.core.results import AdviceRecord, CauseRecord, CheckRecord, ExpectedRecord, Result, StepRecord
from clipcheck.core.shards import Shard
from clipcheck.core.verdict import Verdict
from clipcheck.judge.norms import compare
from clipcheck.judge.wholes import summarise
from tests import samples

NORM, COEFFICIENT, BOUND = 44.19488092528364, 0.2941517079280344, 2e-6
NAMES = ("embed.weight", "blocks.0.norm.weight", "blocks.0.up.weight", "blocks.1.norm.weight", "blocks.1.up.weight")
ROOT_2 = math.sqrt(2)


def shard_of(name, values, rank=0):
    return Shard(name, (rank,), "fp32", RankLayout(values.shape, (((0, values.size),),), (), (rank,)), values)


def gradients(names, scale, change=lambda name, values: values):
    right = {name: scale * np.array([1.0, -2.0, 3.0, 5.0 + number % 3]) for number, name in enumerate(names)}
    shards = [shard_of(name, round_to(change(name, values), "fp32")) for name, values in right.items()]
    return summarise(shards, right, {name: BOUND * np.linalg.norm(each) for name, each in right.items()}, Verdict({}))


def _record(check, values=(), due=None):
    fields = {name: getattr(check, name) for name in ("error", "bound", "ulps", "ranks")}
    return CheckRecord(grade=check.grade.value, values=values, due=due, **fields)


def compared(layout, norm=1.0, logged=None, change=None, impl="mine", names=NAMES, p="2"):
    """Return a parity case whose norm is so many times the true one. `change` alters the clipped gradients."""
    returned, coefficient = (float(round_to(value, "fp32")) for value in (NORM * norm, COEFFICIENT / norm))
    values = {"norm": [returned] * 2, "logged": [returned * (logged or 1)] * 2, "coefficient": [coefficient] * 2}
    due = {"norm": NORM, "logged": NORM, "coefficient": COEFFICIENT}
    checks = {name: _record(compare(own, due[name], BOUND, "fp32")) for name, own in values.items()}
    after = gradients(names, COEFFICIENT, change or (lambda name, right: right / norm))
    is_wrong = any(record.grade == "outside" for record in after)
    checks["grads"] = CheckRecord(grade="outside" if is_wrong else "within bound", error=1e-7, bound=BOUND)
    failed = [name for name, check in checks.items() if check.grade == "outside"]
    return Result(
        id=f"parity/{layout}/L{p}/fp32/basic",
        impl=impl,
        suite="parity",
        layout=layout,
        norm=p,
        dtype="fp32",
        status="fail" if failed else "pass",
        failed=failed,
        checks=checks,
        expected=ExpectedRecord(norm=NORM, coefficient=COEFFICIENT, max_norm=13.0),
        norms=values["norm"],
        logged=values["logged"],
        coefficients=values["coefficient"],
        before=gradients(names, 1.0),
        after=after,
        coefficient=coefficient,
    )


def trained(layout, norms, due=(NORM, 40.0, 30.0), logged=None):
    """Return a trained case with these multiples of one device's norms, step by step."""
    first = compared(layout, norms[0], logged)
    seen = {"norm": first.norms, "logged": first.logged, "coefficient": first.coefficients, "grads": ()}
    expected = {"norm": due[0], "logged": due[0], "coefficient": COEFFICIENT, "grads": None}
    first_step = {name: replace(first.checks[name], values=own, due=expected[name]) for name, own in seen.items()}
    steps = [
        StepRecord(norm=right * times, logged=right * times * (logged or 1), due_norm=right)
        for right, times in zip(due, norms, strict=True)
    ]
    return replace(first, id=f"trained/{layout}/L2/fp32/mlp", suite="trained", first_step=first_step, steps=steps)


def layouts_to_compare():
    return [
        compared("fsdp1"),
        compared("fsdp2"),
        compared("tp2", 1 + 2e-7),
        compared("fsdp4", logged=ROOT_2),
        compared("ddp2-fsdp2", ROOT_2),
        compared("ddp2-tp2", ROOT_2 * (1 + 2e-7)),
        compared("fsdp2-tp2", change=lambda name, right: right * (2 if "norm" in name else 1)),
        *(compared(layout, p="inf") for layout in ("fsdp1", "fsdp2")),
        trained("fsdp2", (1, 1 + 1e-7, 1 - 2e-7)),
        trained("fsdp4", (1, 1, 1), logged=0.5),
        trained("ddp2-fsdp2", (ROOT_2, 1.4, 1.3)),
    ]


def _any_case(chance, number):
    where = "/".join(
        map(chance.choice, (("fsdp2", "tp2", "pp2-fsdp2-tp2"), ("L1", "L2", "L3", "Linf"), ("fp32", "bf16")))
    )
    status = chance.choice(["pass"] * 4 + ["fail"] * 4 + ["error", "hang", "crash", "unsupported", "skip"])
    result = samples.case(f"{where}/case-{number}", status, chance.choice(["mine", "theirs"]))
    if status in ("unsupported", "skip"):
        return replace(result, reason=f"reason {chance.randrange(4)} holds", unlock="Do something else.")
    if status == "pass":
        advice = AdviceRecord(kind="many-collectives", title="Many collectives", sentence=f"It sent {number}.")
        return replace(result, advice=[advice] if number % 3 == 0 else [])
    kinds = {"error": ["raises"], "hang": ["deadlock"], "crash": ["crash"]}.get(status)
    kinds = kinds or chance.sample(["overflow", "local-logged", "epsilon"], chance.choice([1, 1, 2]))
    causes = [CauseRecord(kind=kind, sentence=f"Case {number} has the {kind}, and is not synced.") for kind in kinds]
    failure = {"failed": ["norm", "grads"]} if status == "fail" else {"trouble": f"rank 1 met a {status}"}
    diagnosis = " ".join(cause.sentence for cause in causes)
    return replace(result, **failure, known=number % 2 == 0, causes=causes, cause=kinds[0], diagnosis=diagnosis)


def mixed():
    chance = random.Random(0)
    return [*layouts_to_compare(), *(_any_case(chance, number) for number in range(400))]


def write_mixed(path):
    return samples.write(path, mixed())
