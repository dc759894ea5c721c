"""A `Prober` that needs no ranks. A clip is plain NumPy over all ranks, and each of its steps can be replaced."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from clipcheck.core.expected import ClipArguments, WholeGradient, expect
from clipcheck.core.floats import round_to
from clipcheck.core.geometry import REPLICATE, Mesh, coordinates, ranks_of, shard, window
from clipcheck.core.observation import RankCapture, Reading, assemble
from clipcheck.core.param_layout import ParamLayout, Placement, Role, part_on_mesh
from clipcheck.core.probing import NEVER_CLIPS, Trigger, Variant
from clipcheck.core.shards import Shard, power
from clipcheck.diagnosis import diagnose_call
from clipcheck.judge.calls import judge_call

EPS = 1e-6
ORDINARY_THRESHOLD = 0.3


def lay_out(grid, name, shape, stages=(0,), expert=False, dtype="fp32", **places):
    """Return a parameter that is replicated along every axis for which no place is given."""
    ranks, axes = ranks_of(grid), tuple(axis for axis, _ in grid if axis != "pp")
    placement = Placement(axes, tuple(places.get(axis, REPLICATE) for axis in axes), plain=not axes)
    parts = {
        rank: part_on_mesh(shape, placement.places, Mesh(grid, axes).ranks_around(rank), rank)
        for rank in range(ranks.size)
        if coordinates(grid, rank).get("pp", 0) in stages
    }
    return ParamLayout(name, shape, dtype, placement, tuple(dict(grid)), ranks, parts, frozenset(parts), expert)


GRID = (("fsdp", 2), ("tp", 3))
MODEL = (
    lay_out(GRID, "blocks.0.linear", (4, 6), fsdp=shard(0), tp=shard(1)),
    lay_out(GRID, "blocks.0.norm", (6,), fsdp=shard(0)),
    lay_out(GRID, "blocks.1.linear", (4, 6), fsdp=shard(0), tp=shard(1)),
    lay_out(GRID, "blocks.1.norm", (6,), fsdp=shard(0)),
    lay_out(GRID, "bias", (4,)),
)


@dataclass
class Job:
    """What a clip is given. `grads` holds flat values by parameter name and rank, and `extras` its side effects."""

    params: tuple
    grads: dict
    p: float
    max_norm: float
    dtype: str = "fp32"
    unusual: frozenset = frozenset()
    extras: dict = field(default_factory=dict)
    """By rank, fields of its `Reading`."""
    dtypes: dict = field(default_factory=dict)
    """By parameter name, the dtype that the clip has cast its gradient to."""

    @property
    def size(self):
        return self.params[0].ranks.size


def powers_of(job, param, add_terms=True):
    """Return the power of each rank's part of a gradient."""
    grads, found = job.grads[param.name], np.zeros(job.size)
    for rank, values in grads.items():
        found[rank] = power(sum(grads[other] for other in param.parts[rank].team) if add_terms else values, job.p)
    return found


def reduce(param, powers, **operations):
    """All-reduce each rank's power along the given axes, each with a function such as `np.sum`."""
    grid = powers[param.ranks]
    for dim, axis in reversed(list(enumerate(param.axes))):
        if axis in operations:
            grid = np.broadcast_to(operations[axis](grid, axis=dim, keepdims=True), grid.shape)
    return grid.ravel()


def right_share(job, param, add_terms=True, **changes):
    """Return what a parameter adds to each rank's total. A change replaces an axis's operation, or None drops it."""
    join = np.max if math.isinf(job.p) else np.sum
    operations = {axis: join for axis, role in param.roles.items() if role in (Role.SPLIT, Role.STAGE)}
    operations |= {axis: np.max for axis, role in param.roles.items() if role is Role.TIED}
    operations = {axis: operation for axis, operation in (operations | changes).items() if operation}
    return reduce(param, powers_of(job, param, add_terms), **operations)


def right_root(job, shares):
    return shares.max(axis=0) if math.isinf(job.p) else shares.sum(axis=0) ** (1 / job.p)


def right_coefficient(job, norms):
    return np.minimum(1.0, job.max_norm / (norms + EPS))


@dataclass(frozen=True)
class Clip:
    """The steps of a right clip. Norms and coefficients are arrays by rank."""

    share: Callable = right_share
    root: Callable = right_root
    norm: Callable = lambda job, norms: norms
    coefficient: Callable = right_coefficient
    scale: Callable = lambda job, name, rank, values, coefficient: values * coefficient
    returned: Callable = lambda job, norms: norms
    logged: Callable = lambda job, returned: returned
    afterwards: Callable = lambda job: None

    def __call__(self, job):
        """Clip the job's gradients, and return each rank's reading."""
        with np.errstate(all="ignore"):
            shares = np.array([self.share(job, param) for param in job.params if param.name in job.grads])
            norms = round_to(self.norm(job, self.root(job, shares)), job.dtype)
            returned = self.returned(job, norms)
            logged, coefficients = self.logged(job, returned), self.coefficient(job, norms)
            job.grads = {
                name: {r: round_to(self.scale(job, name, r, v, coefficients[r]), job.dtype) for r, v in grads.items()}
                for name, grads in job.grads.items()
            }
        self.afterwards(job)
        readings = [Reading(float(norm), float(log)) for norm, log in zip(returned, logged, strict=True)]
        return [reading._replace(**job.extras.get(rank, {})) for rank, reading in enumerate(readings)]


def shards_by_rank(job):
    """Return what each rank holds of the job's gradients."""
    found = [[] for _ in range(job.size)]
    for param in job.params:
        for rank, values in job.grads.get(param.name, {}).items():
            dtype = job.dtypes.get(param.name, job.dtype)
            found[rank].append(Shard(param.name, (rank,), dtype, param.parts[rank], values))
    return found


def capture(clip, job):
    """Call the clip, and return what each rank records."""
    before = shards_by_rank(job)
    readings = clip(job)
    return [RankCapture(*each) for each in zip(readings, before, shards_by_rank(job), strict=True)]


@dataclass(frozen=True)
class Call:
    """One call of a clip, on gradients that are small whole multiples of `scale`. It is a `Prober`."""

    clip: Clip = field(default_factory=Clip)
    params: tuple = MODEL
    p: float = 2.0
    threshold: float = ORDINARY_THRESHOLD
    """max_norm, as a share of the norm."""
    scale: float = 2.0**-4
    dtype: str = "fp32"
    unusual: frozenset = frozenset()
    """Triggers that change no value, and that a clip may look at."""
    poison: float | None = None
    """A non-finite value for the first parameter's last element."""
    error_if_nonfinite: bool = False
    seed: int = 0
    log: list = field(default_factory=list)
    """Every call that was made, by this prober and its variants."""

    def observe(self):
        self.log.append(("observe", self.threshold, self.scale, self.dtype, self.unusual))
        random = np.random.default_rng(self.seed)
        wholes = [random.integers(1, 16, p.shape) * random.choice([-1, 1], p.shape) * self.scale for p in self.params]
        live = [whole for param, whole in zip(self.params, wholes, strict=True) if param.live]
        gradients = [WholeGradient(whole, self.dtype, self.scale) for whole in live]
        size = self.params[0].ranks.size
        max_norm = self.threshold * expect(gradients, ClipArguments(self.p, None, EPS), size).norm
        if self.poison is not None:
            wholes[0].flat[-1] = self.poison
        with np.errstate(all="ignore"):
            expected = expect(gradients, ClipArguments(self.p, max_norm, EPS, self.error_if_nonfinite), size)
        grads = {param.name: self._spread(param, whole) for param, whole in zip(self.params, wholes, strict=True)}
        job = Job(self.params, grads, self.p, max_norm, self.dtype, self.unusual)
        return assemble(expected, self.params, capture(self.clip, job))

    def _spread(self, param, whole):
        """Partial terms have both signs, and add up exactly."""
        found = {}
        for rank in param.live:
            part = param.parts[rank]
            offset = len(part.team) - 1 if rank == part.team[0] else -1
            own = whole[window(part.box)].ravel() if rank == part.team[0] else np.zeros(part.size)
            found[rank] = own + offset * self.scale
        return found

    def probe(self, probes):
        spelled = [[(spike.param, spike.element, spike.values.tolist()) for spike in spikes] for spikes in probes]
        self.log.append(("probe", repr(spelled)))
        return [self._answer(spikes) for spikes in probes]

    def _answer(self, spikes):
        grads = {param.name: {rank: np.zeros(param.sizes[rank]) for rank in param.live} for param in self.params}
        for spike in spikes:
            for rank in np.flatnonzero(spike.values):
                grads[spike.param][rank][spike.element] = spike.values[rank]
        readings = self.clip(Job(self.params, grads, self.p, NEVER_CLIPS))
        return np.array([reading.norm for reading in readings], dtype=float)

    def variants(self):
        changes = {trigger: {"unusual": self.unusual - {trigger}} for trigger in sorted(self.unusual)}
        for trigger, name in ((Trigger.THRESHOLD, "threshold"), (Trigger.SCALE, "scale"), (Trigger.DTYPE, "dtype")):
            if getattr(self, name) != getattr(Call, name):
                changes[trigger] = {name: getattr(Call, name)}
        keywords = {Trigger.KEYWORDS: (("foreach", True),)}
        return [
            Variant(trigger, dataclasses.replace(self, **change), keywords.get(trigger, ()))
            for trigger, change in changes.items()
        ]


def causes_of(call):
    """Make a call that must fail, and return its causes."""
    observation = call.observe()
    verdict = judge_call(observation)
    assert verdict.failed()
    return diagnose_call(observation, verdict, call)
