"""One judged call of a clip, and the only way in which a diagnosis has the implementation called again."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Evidence, Quoted
from clipcheck.core.norms import HIGHEST
from clipcheck.core.observation import Observation
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.probing import Prober, Spike, Trigger, Variant
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis.fields import furthest, ratio
from clipcheck.judge.calls import judge_call


class JudgedCall:
    """A call with its verdict. It keeps every answer, so that one diagnosis repeats no probe and no variant."""

    def __init__(self, observation: Observation, verdict: Verdict, prober: Prober | None = None) -> None:
        self.observation, self.verdict, self.expected = observation, verdict, observation.expected
        self.failed = verdict.failed()
        self.norms = tuple(reading.norm for reading in observation.readings)
        self._prober = prober
        self._answers: dict[Hashable, list[np.ndarray]] = {}
        self.made_ordinary: frozenset[Trigger] = frozenset()
        self.relatives: dict[frozenset[Trigger], JudgedCall] = {}

    @property
    def can_probe(self) -> bool:
        """Whether the implementation can be called again, with a norm under which the values of a probe are safe."""
        return self._prober is not None and not HIGHEST < self.expected.p < math.inf

    @functools.cached_property
    def params(self) -> list[ParamLayout]:
        """The parameters that have a gradient on some rank."""
        return [param for param in self.observation.params if param.live]

    @functools.cached_property
    def variants(self) -> list[Variant]:
        """A variant for each thing that is unusual about the call."""
        if self._prober is None:
            return []
        return [variant for variant in self._prober.variants() if variant.trigger not in self.made_ordinary]

    def probe(self, probes: Sequence[Sequence[Spike]]) -> list[np.ndarray]:
        """Return each rank's norm for each probe. Raises `RanksFailed`."""
        assert self._prober is not None
        key = tuple(
            tuple((spike.param, spike.element, spike.values.tobytes()) for spike in spikes) for spikes in probes
        )
        if key not in self._answers:
            self._answers[key] = self._prober.probe(probes)
        return self._answers[key]

    def run(self, variant: Variant) -> "JudgedCall":
        """Return the variant's call, judged. Raises `RanksFailed`."""
        made_ordinary = self.made_ordinary | {variant.trigger}
        if made_ordinary not in self.relatives:
            observation = variant.prober.observe()
            call = JudgedCall(observation, judge_call(observation), variant.prober)
            call.made_ordinary, call.relatives = made_ordinary, self.relatives
            self.relatives[made_ordinary] = call
        return self.relatives[made_ordinary]

    def is_cured_by(self, trigger: Trigger, check: CheckName) -> bool:
        """Return whether the check passes once the trigger is made ordinary. Raises `RanksFailed`."""
        return any(variant.trigger is trigger and check not in self.run(variant).failed for variant in self.variants)

    def quote(self, check: CheckName) -> Quoted:
        """Return a check's message as evidence."""
        return Quoted(check, self.verdict.checks[check].message)

    def cause(self, kind: CauseKind, check: CheckName, evidence: Evidence | None = None) -> Cause:
        """Return a cause with all that the failed check shows. The evidence is by default the check's message."""
        parameters: tuple[str, ...] = ()
        factors: list[float | None] = []
        if check in (CheckName.NORM, CheckName.RANKS_AGREE):
            factors = [ratio(norm, self.expected.norm) for norm in self.norms]
        elif check in (CheckName.GRADS, CheckName.COEFFICIENT):
            wrong = self.verdict.wrong
            parameters = tuple(wrong)
            factors = [ratio(factor, self.expected.coefficient) for name in wrong for factor in wrong[name].values()]
        return Cause(
            kind,
            parameters,
            factor=furthest(factors),
            dtype=self.expected.dtype,
            ranks=tuple(map(int, self.verdict.checks[check].ranks)),
            evidence=evidence or self.quote(check),
        )


Diagnose = Callable[[JudgedCall], Cause]
"""Returns the gravest cause of a call. The search for a scaling fault uses it on variants."""
