"""Finds out how a clip came to scale every gradient by one wrong factor."""

import dataclasses
import math
from typing import Literal

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.floats import round_to
from clipcheck.core.probing import Trigger
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis import triggers
from clipcheck.diagnosis.fields import based_on, ratio
from clipcheck.diagnosis.formula import narrower_format
from clipcheck.diagnosis.judged_call import Diagnose, JudgedCall

_ORDINARY = {Trigger.THRESHOLD: Basis.ORDINARY_THRESHOLD, Trigger.SCALE: Basis.ORDINARY_SCALE}
_MOST_EPSILONS = 64
"""An epsilon up to this many times the declared one may be that one, added once for each shard."""


class OneFactor:
    """The hypotheses for one factor. Each returns a cause if it fits, and the more specific ones are tried first."""

    def __init__(self, call: JudgedCall, check: CheckName, factor: float, slack: float, diagnose: Diagnose) -> None:
        self.call, self.check, self.factor, self.slack, self.diagnose = call, check, factor, slack, diagnose
        expected = call.expected
        self.norm, self.max_norm, self.eps = expected.norm, expected.max_norm, expected.eps
        self.coefficient = expected.coefficient
        self.scaling = ev.Scaling(self.norm, self.max_norm, self.eps, self.coefficient, factor)
        self.implied_eps = self.max_norm / factor - self.norm if self.max_norm and factor > 0 else math.nan

    def explain(self) -> Cause:
        """Return the first hypothesis that fits, or an `unexplained` cause. Raises `RanksFailed`."""
        return (
            self._not_capped()
            or self._epsilon_at_small_scale()
            or self._not_scaled()
            or self._scaled_twice()
            or self._measured_epsilon()
            or self._rounded()
            or self._no_epsilon()
            or self._unusual_threshold()
            or triggers.triggered(self.call, self.check)
            or self._large_epsilon()
            or self._other_max_norm()
            or self._ordinary_cause()
            or self._cause(CauseKind.UNEXPLAINED, self.scaling)
        )

    def _not_capped(self) -> Cause | None:
        if self.max_norm is None or self.coefficient != 1 or self.factor <= 1:
            return None
        return self._threshold("uncapped") if self._is(self.max_norm / (self.norm + self.eps)) else None

    def _epsilon_at_small_scale(self) -> Cause | None:
        eps = self.implied_eps
        differs = self.coefficient < 1 and self.norm < 1e-3 and abs(eps - self.eps) > 0.05 * self.eps
        if differs and self.call.is_cured_by(Trigger.SCALE, CheckName.GRADS):
            return self._epsilon(0.0 if abs(eps) < self.eps / 100 else eps, only_at_this_scale=True)
        return None

    def _not_scaled(self) -> Cause | None:
        if self.factor != 1 or self.call.is_cured_by(Trigger.THRESHOLD, CheckName.GRADS):
            return None
        if (ordinary := self._ordinary_cause()) and ordinary.kind is not CauseKind.NOT_SCALED:
            return ordinary
        cause = self._cause(CauseKind.NOT_SCALED, self.scaling)
        if (trigger := triggers.triggered(self.call, self.check)) and trigger.kind is CauseKind.TRIGGER:
            return dataclasses.replace(cause, related=trigger)
        return cause

    def _scaled_twice(self) -> Cause | None:
        if self.coefficient < 1 and self.factor != 1 and self._is(self.coefficient**2):
            return self._cause(CauseKind.SCALED_TWICE, self.scaling)
        return None

    def _measured_epsilon(self) -> Cause | None:
        """The factor is precise enough to show epsilon: another power of ten, or one epsilon for each shard."""
        eps, blur = self.implied_eps, 2 * self.slack * self.norm
        if not (math.isfinite(eps) and self.factor < 1 and blur < 1e-3 * self.eps):
            return None
        nearest = 10.0 ** round(math.log10(eps)) if eps > blur else 0.0
        if abs(eps - nearest) <= blur and nearest != self.eps:
            return self._epsilon(nearest)
        if 1 < eps / self.eps < _MOST_EPSILONS:
            order = self.call.expected.p if math.isfinite(self.call.expected.p) else 1
            times = round((eps / self.eps) ** order)
            if times > 1 and abs(self.eps * times ** (1 / order) - eps) <= blur:
                return self._epsilon(eps)
        return None

    def _rounded(self) -> Cause | None:
        """The factor is so close that rounding it, or the divisor that gives it, may be the fault."""
        if not self.coefficient or self.factor == 1:
            return None
        narrow = narrower_format(abs(self.factor / self.coefficient - 1), self.call.expected.dtype)
        if narrow is None:
            return None
        values, formats, eps = [self.factor], ["fp16", "bf16"], self.implied_eps
        if narrow == "fp32":
            formats = ["fp32"]
            if math.isfinite(eps):
                values += [self.norm + eps, self.norm + eps - self.eps]
        if any(math.isclose(x, float(round_to(x, name)), rel_tol=self.slack) for x in values for name in formats):
            if self._no_epsilon():
                return self._cause(CauseKind.UNEXPLAINED, ev.RoundedOrNoEpsilon(self.scaling))
            return self._cause(CauseKind.PRECISION, self.scaling)
        return self._epsilon(eps) if narrow == "fp32" and 0 < eps < _MOST_EPSILONS * self.eps else None

    def _no_epsilon(self) -> Cause | None:
        if self.max_norm and self.norm and self.factor < 1 and self._is(self.max_norm / self.norm):
            return self._epsilon(0.0)
        return None

    def _unusual_threshold(self) -> Cause | None:
        return self._threshold("unusual") if self.call.is_cured_by(Trigger.THRESHOLD, CheckName.GRADS) else None

    def _large_epsilon(self) -> Cause | None:
        """The implied epsilon is near a power of ten, and is small beside the norm."""
        eps = self.implied_eps
        if self.factor < 1 and 0 < eps < 2e-2 * min(self.norm, 1):
            exponent = round(math.log10(eps))
            if abs(math.log10(eps) - exponent) < 0.03:
                return self._epsilon(float(f"{eps:.1g}"))
        return None

    def _other_max_norm(self) -> Cause | None:
        return self._threshold("shifted") if self.max_norm and 0 < self.factor < 1 else None

    def _ordinary_cause(self) -> Cause | None:
        """An extreme threshold or scale can hide how the factor arose. If the ordinary call fails too, it tells."""
        for variant in self.call.variants:
            if variant.trigger in _ORDINARY and CheckName.GRADS in self.call.run(variant).failed:
                return based_on(_ORDINARY[variant.trigger], self.diagnose(self.call.run(variant)))
        return None

    def _is(self, value: float) -> bool:
        return math.isclose(self.factor, value, rel_tol=self.slack)

    def _cause(self, kind: CauseKind, evidence: ev.ScalingEvidence) -> Cause:
        cause = self.call.cause(kind, self.check, evidence)
        return dataclasses.replace(cause, parameters=(), factor=ratio(self.factor, self.coefficient))

    def _threshold(self, how: Literal["uncapped", "unusual", "shifted"]) -> Cause:
        return self._cause(CauseKind.THRESHOLD, ev.Threshold(how, self.scaling))

    def _epsilon(self, seen: float, only_at_this_scale: bool = False) -> Cause:
        return self._cause(CauseKind.EPSILON, ev.OtherEpsilon(seen, self.scaling, only_at_this_scale))
