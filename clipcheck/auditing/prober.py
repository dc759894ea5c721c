"""Calls the user's clip inside the job, for the judge and for the diagnosis.

Every method here is a collective, and gives the same answer on every rank. So the ranks all run the same diagnosis,
and stay in step.
"""

import dataclasses
import functools
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from clipcheck.api import Clipper, Context
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.local_model import LocalModel
from clipcheck.auditing.loss_scaling import LossScaling
from clipcheck.auditing.measuring import Measures, is_at
from clipcheck.auditing.sampling import Sampler, sample
from clipcheck.auditing.saved import collecting_garbage
from clipcheck.capture.chunks import Elements
from clipcheck.capture.returned import read_norm
from clipcheck.capture.tensors import dtype_name, settle
from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS
from clipcheck.core.observation import Observation, RankCapture, Reading, assemble
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.probing import NEVER_CLIPS, Spike, Trigger, Variant
from clipcheck.core.rank_states import RanksFailed, RankState, raised_state
from clipcheck.core.shards import Sample, Shard
from clipcheck.runners.introspection import count_operations

T = TypeVar("T")

_LONGEST_STACK = 4000
_NO_VALUES = np.zeros(0)


class PeersStranded(BaseException):
    """The clip raised here and left other ranks in a collective. It must pass the guard around a diagnosis."""


@dataclass(frozen=True)
class AuditedJob:
    """The user's job on this rank, and the clip that is audited."""

    channel: Channel
    params: Sequence[ParamLayout]
    model: LocalModel
    scaling: LossScaling
    clipper: Clipper
    context: Context
    norm_type: Any
    """As the user gave it, which may be a string."""
    timeout: float
    collects_garbage: bool
    """Whether the job has the garbage collector on, as the clip then has."""

    def measure(self, scale: float = 1.0) -> Measures:
        """Load the gradients times `scale`, and measure them."""
        with torch.no_grad():
            return Measures(self.channel, self.params, self.model, float(self.norm_type), scale)

    def expected(self, measures: Measures, max_norm: float) -> Expected:
        """Return what one device gives for the measured gradients."""
        expected = measures.expected(max_norm, self.clipper.eps)
        if not expected.norm > 0 or (measures.loss_scale == 1 and not is_at(expected.norm, max_norm, expected)):
            return expected
        # Epsilon may rightly be lost: beside scaled gradients, or by leaving alone those that are already clipped.
        coefficient = expected.bounds.coefficient + min(expected.eps / expected.norm, 1.0)
        return dataclasses.replace(expected, bounds=dataclasses.replace(expected.bounds, coefficient=coefficient))

    def call(self, max_norm: Any) -> Reading:
        """Call the clip on the gradients that are loaded, and return what this rank saw."""
        self.scaling.rewind()
        if isinstance(max_norm, Tensor):
            max_norm = max_norm.clone()
        parameters, operations = self.model.hand_over(), count_operations()

        def clip() -> tuple[Any, int]:
            with collecting_garbage(self.collects_garbage):
                value = self.clipper.clip(parameters, max_norm, self.norm_type, self.context)
            return value, count_operations() - operations

        value, collectives = self._on_all_ranks(clip)
        return self._on_all_ranks(lambda: read_norm(self.clipper, value))._replace(collectives=collectives)

    def _on_all_ranks(self, step: Callable[[], T]) -> T:
        """Run a step, and raise `RanksFailed` on every rank if it raises on any."""
        rank = self.channel.rank
        try:
            value = step()
        except Exception as error:
            state = _encodable(raised_state(rank, error, traceback.format_exc()[-_LONGEST_STACK:]))
            try:
                states = self.channel.gather(state, RankState, self.timeout)
            except TimeoutError:
                raise PeersStranded(
                    f"clipcheck.audit: the clip raised {state.detail} on rank {rank}, and other ranks have "
                    f"not come back from it in {self.timeout:g} s. They are probably waiting for this one in a "
                    "collective, so the job cannot go on. This rank's gradients and weights are as they were."
                ) from error
        else:
            states = self.channel.gather(RankState(rank, "returned"), RankState)
            if all(state.state == "returned" for state in states):
                return value
        raise RanksFailed("error", states)


def _encodable(state: RankState) -> RankState:
    """An exception's text may hold lone surrogates, as a file's name does, and MessagePack refuses those."""
    detail, stack, message = (
        text.encode(errors="backslashreplace").decode() for text in (state.detail, state.stack, state.message)
    )
    return dataclasses.replace(state, detail=detail, stack=stack, message=message)


class JobProber:
    """Stands for one call of the clip on the job's own gradients, at the scale that `measure` gives them."""

    def __init__(self, job: AuditedJob, measure: Callable[[], Measures], max_norm: Any) -> None:
        self._job, self._measure, self._max_norm = job, functools.cache(measure), max_norm

    @functools.cached_property
    def _expected(self) -> Expected:
        return self._job.expected(self._measure(), float(self._max_norm))

    def observe(self) -> Observation:
        """Make the call. Each rank shares a sample of each of its gradients."""
        return assemble(self._expected, self._job.params, self._capture_all_ranks())

    def _capture_all_ranks(self) -> list[RankCapture]:
        job = self._job
        job.model.load(self._measure().scale)
        try:
            reading = job.call(self._max_norm)
        except RanksFailed as failure:
            if math.isfinite(self._expected.norm):
                raise
            return [RankCapture(Reading(raised=state.detail)) for state in failure.ranks]
        with torch.no_grad():
            before, after = self._read_gradients()
            touched = tuple(f"the weight {name}" for name in job.model.restore_weights()[:1])
        return job.channel.gather(RankCapture(reading._replace(touched=touched), before, after), RankCapture)

    def _read_gradients(self) -> tuple[list[Shard], list[Shard]]:
        """Which elements decide the checks is known only after the call, so both sides are read then."""
        job, ranks = self._job, (self._job.channel.rank,)
        before, after, clipped, lost = {}, {}, {}, []
        for name, param in job.model.params.items():
            if param.grad is not None:
                before[name] = Shard(name, ranks, param.dtype, param.part._replace(team=ranks), _NO_VALUES)
            if (grad := param.parameter.grad) is not None:
                grad = settle(param.within(grad), param.placements)
                part, dtype = param.part_of(grad), dtype_name(grad)
                after[name] = Shard(name, ranks, dtype, part._replace(team=ranks), _NO_VALUES)
            if not param.is_live or not param.part.size:
                continue
            if grad is not None and (dtype, part.shape) == (param.dtype, param.part.shape):
                clipped[name] = param.elements(grad, part, job.scaling.now(param.parameter))
            else:
                lost.append(name)
        # Adding Partial terms is a collective, which a rank that has lost its term cannot join.
        for name in set().union(*job.channel.gather(lost, list[str])) & clipped.keys():
            if len(job.model.params[name].part.team) > 1:
                del clipped[name]
        self._fill(before, after, clipped)
        return list(before.values()), list(after.values())

    def _fill(self, before: dict[str, Shard], after: dict[str, Shard], clipped: Mapping[str, Elements]) -> None:
        """Give empty shards their samples. Partial terms are added here, so each rank of a team has the sum."""
        model, measures, samplers = self._job.model, self._measure(), []
        for name, elements in clipped.items():
            given, workspace = model.given(name, measures.scale), model.workspace(elements.device)
            samplers.append(Sampler(given, elements, self._expected, workspace, name in measures.copied))
        for name, sampler, chosen in zip(clipped, samplers, sample(samplers, self._expected), strict=True):
            was, now, measure, terms = before[name], after[name], measures.local[name], model.loaded(name).terms
            known = Sample(chosen.positions.tolist(), measure.power, measure.term_power, sampler.checksum)
            # Copies that differed by rounding before the clip need not agree after it.
            part = was.part._replace(replica=(*was.part.replica, measure.checksum))
            magnitude = chosen.magnitude if terms > 1 else None
            before[name] = Shard(name, was.ranks, was.dtype, part, chosen.before, magnitude, terms, known)
            after[name] = Shard(name, now.ranks, now.dtype, now.part, chosen.after, sample=known)

    def probe(self, probes: Sequence[Sequence[Spike]]) -> list[np.ndarray]:
        """Make one call for each probe in turn, and return each rank's norm for each."""
        job, norms = self._job, []
        max_norm = min(NEVER_CLIPS, FORMATS[self._expected.dtype].largest)
        for spikes in probes:
            job.model.load(0.0)
            for spike in spikes:
                if value := float(spike.values[job.channel.rank]):
                    job.model.set_element(spike.param, spike.element, value)
            norms.append(np.array(job.channel.gather(job.call(max_norm).norm, float | None), dtype=float))
        return norms

    def variants(self) -> Sequence[Variant]:
        """Return the call at an ordinary threshold, and at an ordinary scale, where it is not at one."""
        job, norm, max_norm = self._job, self._expected.norm, float(self._max_norm)
        if not 0 < norm < math.inf:
            return []
        variants = []
        if not 0.01 < max_norm / norm < 0.9:
            variants.append(Variant(Trigger.THRESHOLD, JobProber(job, self._measure, norm / 3)))
        if not 1e-2 < norm < 200:
            factor = 2.0 ** round(math.log2(8 / norm))
            measure = functools.partial(job.measure, factor * self._measure().scale)
            variants.append(Variant(Trigger.SCALE, JobProber(job, measure, max_norm * factor)))
        return variants
