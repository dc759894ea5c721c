"""Compares a job with its reference, step by step, for as long as their weights agree."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import OffBy, OtherCoefficient, Quoted
from clipcheck.core.outcome import Comparison
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import attempt
from clipcheck.judge.norms import relative_error
from clipcheck.recording.judging import comparable, limits
from clipcheck.recording.judging.acting import Limit
from clipcheck.recording.judging.alone import JudgedStep
from clipcheck.recording.judging.bounds import WIDEST, Graded
from clipcheck.recording.judging.clip_causes import infer
from clipcheck.recording.judging.gradient_causes import gradient_causes, is_certain, is_common_factor
from clipcheck.recording.judging.layouts import param_layouts
from clipcheck.recording.judging.outlines import Outline, outline_of
from clipcheck.recording.judging.pairs import Measured, Pair
from clipcheck.recording.judging.snapshots import NORMS
from clipcheck.recording.records import FIRST_STEPS, Alignment, Gap
from clipcheck.reports.cause_text.phrases import some


class Comparer:
    """Takes the job's steps in order. `reference` gives the outline of a step, or None if it was not recorded.

    `limit` is that of the reference's clip.
    """

    def __init__(
        self,
        reference: Callable[[int], Outline | None],
        measured: Measured | None,
        alignment: Alignment,
        limit: Limit | None,
    ) -> None:
        self._reference, self._measured, self._alignment, self._limit = reference, measured, alignment, limit
        self.verdicts: dict[int, Verdict] = {}
        self.gaps: list[Gap] = []
        self.parted = ""
        """How the weights came to differ, if later steps could not be compared for that."""
        self._has_gradient: dict[str, bool] = {}
        self.causes: list[Cause] = []
        self.diagnosis_error = ""
        self.shown: Pair | None = None
        """The first step that fails, or else the first."""
        self._last: Pair | None = None
        self._is_open = True
        self._has_skipped_alone = False
        self._unexplained_clips: list[tuple[JudgedStep, Pair, Check]] = []

    def add(self, judged: JudgedStep) -> None:
        """Compare one more step, if that is still possible."""
        if judged.starts_apart:
            self.parted = "its copies differ, and one device cannot have two values for a weight"
        if self.parted or not self._is_open:
            return
        reference = self._reference(judged.step.number)
        self._has_skipped_alone |= bool(judged.step.skipping) != (reference is None)
        if judged.step.skipping or reference is None or not math.isfinite(reference.true_norm):
            return
        starts_alike = self._last is None or self._alignment.is_followed
        pair = Pair(outline_of(judged), reference, self._measured, is_later=not starts_alike)
        if starts_alike:
            if gap := comparable.other_model(pair) or comparable.other_weights(pair):
                return self._close(comparable.OTHER_OVERFLOWS if self._has_skipped_alone else gap)
        elif drift := comparable.drift(pair):
            self.parted = f"by then the weight {drift}"
            return
        self._compare(judged, pair)
        self._last = pair
        if pair.job.apart.size or pair.reference.apart.size:
            self.parted = "copies of the weights differ by then"

    @property
    def always_zero(self) -> list[str]:
        """The parameters whose gradients, in the reference too, were all zeros in every compared step."""
        return [name for name, has_gradient in self._has_gradient.items() if not has_gradient]

    def _close(self, gap: Gap) -> None:
        self._is_open = False
        self.gaps.append(gap)

    def _compare(self, judged: JudgedStep, pair: Pair) -> None:
        checks = {CheckName.SYNCED: _check_gradients(pair, pair.before, "before the clip")}
        if not pair.reference.is_clip_wrong:
            checks[CheckName.PARITY] = _check_parity(pair)
            if checks[CheckName.PARITY].grade != OUTSIDE and (off_limit := self._check_limit(judged, pair)):
                checks[CheckName.PARITY] = off_limit
        if checks[CheckName.SYNCED].grade == OUTSIDE:
            if stalled := _stalled_sums(pair):
                return self._close(stalled)
            if pair.job.has_clip != pair.reference.has_clip and not pair.after.is_wrong.any():
                return self._close(_unseen_clip(pair))
            if not self._explain_gradients(judged, pair):
                return
        elif checks.get(CheckName.PARITY, Check()).grade == OUTSIDE and not judged.verdict.failed():
            self._unexplained_clips = [*self._unexplained_clips, (judged, pair, checks[CheckName.PARITY])][:FIRST_STEPS]
        verdict = Verdict(checks)
        if self.shown is None or (verdict.failed() and not any(each.failed() for each in self.verdicts.values())):
            self.shown = pair
        if not self.verdicts:
            self.gaps += _partly_compared(pair)
        theirs = pair.reference.before.at(pair.theirs)
        is_zero = (theirs.norm == 0) & (pair.job.before.norm[pair.own] == 0)
        for name, is_zero_now in zip(pair.names(theirs.exists), is_zero[theirs.exists].tolist(), strict=True):
            self._has_gradient[name] = self._has_gradient.get(name, False) or not is_zero_now
        # Once the weights differ in a bit, a step can still show a fault, but no longer how close the runs are.
        self.verdicts[pair.job.number] = verdict if verdict.failed() or not pair.drift_slack else Verdict({})

    def _check_limit(self, judged: JudgedStep, pair: Pair) -> Check | None:
        """Return a failure if the clip leaves another norm than the reference's, whatever the gradients' noise."""
        if self._limit is None or pair.job.clipped_norm is None:
            return None
        check = limits.check_limit(pair.job.clipped_norm, self._limit, pair.reference.model.recording.name)
        if check.grade == OUTSIDE:
            return check
        dtypes = {*judged.step.dtypes, *(param.piece.dtype for param in pair.reference.model.params)}
        if not pair.job.norms and limits.is_unusual(check, self._limit, dtypes):
            self.gaps.append(limits.IN_DOUBT)
        return None

    def _explain_gradients(self, judged: JudgedStep, pair: Pair) -> bool:
        """Find the causes, and return whether the job is to blame."""
        layouts = list(param_layouts(judged.step.before, judged.step.dtypes).values())
        diagnosis = attempt(lambda: gradient_causes(pair, self._last, layouts, self._alignment.unsummed))
        is_sure = all(map(is_certain, diagnosis.causes)) and pair.is_placed.all()
        gap = self._doubt(diagnosis.causes) or (None if is_sure else comparable.other_inputs(pair))
        if not diagnosis.causes and not pair.job.apart.size:
            gap = Gap("The reference's own copies differ, so it is no guide.", "Mend the reference first.")
        if gap is not None:
            self._close(gap)
            return False
        causes = diagnosis.causes
        if pair.job.apart.size and not pair.job.has_clip:
            causes = tuple(cause for cause in causes if not _may_be_a_coefficient(cause))
        self.causes = _with_later(self.causes, causes)
        self.diagnosis_error = self.diagnosis_error or diagnosis.error
        return True

    def _doubt(self, causes: Sequence[Cause]) -> Gap | None:
        """Return the gap, if aligning could have brought about one of these causes."""
        alignment = self._alignment
        for cause in causes:
            if not is_certain(cause) and alignment.doubt_of_direction:
                return _doubting(alignment.doubt_of_direction)
            is_doubted = math.isclose(cause.factor or 0, alignment.doubted_factor or cause.factor or 0, rel_tol=0.1)
            if is_common_factor(cause) and is_doubted and alignment.doubt_of_scale:
                return _doubting(alignment.doubt_of_scale)
        return None

    def clip_causes(self) -> list[Cause]:
        """Return why the reference's gradients were clipped otherwise, where the job alone shows nothing wrong."""
        return _other_clip(self._unexplained_clips) if self._unexplained_clips else []


def _doubting(doubt: Gap) -> Gap:
    return Gap(
        f"Its gradients differ from the reference's, but that need not be its fault. {doubt.reason}", doubt.unlock
    )


def _may_be_a_coefficient(cause: Cause) -> bool:
    """A clip that was not found puts a factor on the other gradients, when some are never summed."""
    return isinstance(cause.evidence, OffBy) and not cause.evidence.matches


def _with_later(earlier: Sequence[Cause], later: Sequence[Cause]) -> list[Cause]:
    """Return the causes of earlier steps with those of another. One that comes again may have more parameters now."""
    causes = list(earlier)
    for cause in later:
        same = next((number for number, other in enumerate(earlier) if _is_same_fault(other, cause)), None)
        if same is None:
            causes.append(cause)
        elif causes[same].parameters and causes[same].kind is cause.kind:
            parameters = tuple(dict.fromkeys([*causes[same].parameters, *cause.parameters]))
            causes[same] = dataclasses.replace(causes[same], parameters=parameters)
    return causes


def _is_same_fault(earlier: Cause, later: Cause) -> bool:
    """A difference without a cause is a further fault only where the earlier one would have shown again as itself."""
    if later.kind is CauseKind.UNEXPLAINED and (not is_certain(earlier) or earlier.kind is CauseKind.STALE):
        return not earlier.parameters or earlier.kind is later.kind or set(later.parameters) <= set(earlier.parameters)
    return earlier.kind is later.kind and math.isclose(earlier.factor or 0, later.factor or 0, rel_tol=0.1)


def _stalled_sums(pair: Pair) -> Gap | None:
    """A bias adds terms of one sign, so its stalled sum can be a clean multiple. That of a weight is not."""
    is_stalled = np.isin(pair.own, list(pair.job.stalled)) | np.isin(pair.theirs, list(pair.reference.stalled))
    wrong, found = pair.before.is_wrong, pair.before.differences
    is_a_weight = np.array([param.name.endswith("weight") for param in pair.params])
    is_a_multiple = (found.turn <= pair.distance) & (np.abs(found.factor - 1) > WIDEST)
    if (wrong & (~is_stalled | (is_a_weight & is_a_multiple) | np.isin(pair.own, pair.job.apart))).any():
        return None
    reason = (
        f"The gradients of {some(pair.names(pair.before.is_wrong))} differ from the reference's, but that need not be "
        "its fault. On the CPU, torch adds a LayerNorm's rows in 16 bits, and a sum of so many stops growing."
    )
    return Gap(reason, "Give each pass at most 256 rows, or run on real or simulated GPUs, which add in fp32.")


def _unseen_clip(pair: Pair) -> Gap:
    name = (pair.reference if pair.job.has_clip else pair.job).model.recording.name
    reason = (
        f"The optimizers consume the reference's gradients, but the clip of {name} was not found. "
        "An active clip hides a common factor, so the gradients before it must be compared too."
    )
    return Gap(reason, "Name the function that clips with --clip.")


def _partly_compared(pair: Pair) -> list[Gap]:
    gaps = []
    if (unplaced := pair.has_gradient & ~pair.is_placed).any():
        reason = f"Where the ranks' parts of {some(pair.names(unplaced))} lie is unknown, so only norms were compared."
        gaps.append(Gap(reason, "Say where they lie, with [[shard]] in a file for --declare."))
    if (loose := pair.has_gradient & ~pair.before.is_noise & (pair.distance > WIDEST)).any():
        reason = f"Rounding alone moves the gradients of {some(pair.names(loose))} too far to tell a fault from it."
        gaps.append(Gap(reason, "Compare the runs in a finer precision."))
    if pair.reference.is_clip_wrong:
        gaps.append(Gap("The reference's own clip is wrong, so the clips were not compared.", "Mend the reference."))
    return gaps


def _check_gradients(pair: Pair, graded: Graded, when: str) -> Check:
    found, rows = graded.differences, np.flatnonzero(pair.has_gradient)
    wrong = rows[graded.is_wrong[rows]]
    if not wrong.size and found.is_bitwise[rows].all():
        return Check(BITWISE, 0.0, float(np.median(pair.distance)), 0.0)
    candidates = wrong if wrong.size else rows[~found.is_bitwise[rows]]
    if (telling := candidates[~graded.is_noise[candidates]]).size:
        candidates = telling
    worst = candidates[np.argmax((found.error / graded.bound)[candidates])]
    message = f"{when}, the gradient of {pair.params[worst].name} differs from {pair.reference.model.recording.name}'s"
    if wrong.size:
        message += f", and has {found.factor[worst]:.6g} times its norm"
    if wrong.size > 1:
        message += f"; {wrong.size - 1} more differ"
    return Check(
        OUTSIDE if wrong.size else BOUNDED, float(found.error[worst]), float(graded.bound[worst]), None, message
    )


def _compare_numbers(what: str, values: Sequence[float | None], expected: float, pair: Pair) -> Comparison:
    errors = [(relative_error(value, expected), value) for value in values if value is not None]
    error, value = max(errors)
    grade = BITWISE if error == 0 else BOUNDED if error <= pair.coefficient_bound else OUTSIDE
    message = f"{what} is {value!r}, and in {pair.reference.model.recording.name} {expected!r}"
    return Comparison(Check(grade, error, pair.coefficient_bound, None, message), values, expected)


def compare_values(pair: Pair) -> dict[CheckName, Comparison]:
    """Compare the norm, the logged norm, the coefficient and the consumed gradients with the reference's.

    A norm that the job does not show, and the coefficient, come from sums whose last bits depend on the sharding.
    Where the gradients have equal bits, so have those.
    """
    job, reference, found = pair.job, pair.reference, {}
    is_same_before, is_same_after = (
        each.differences.is_bitwise[pair.has_gradient].all() for each in (pair.before, pair.after)
    )
    if job.norms and reference.norms:
        expected = next(norm for norm in reference.norms if norm is not None)
        found[CheckName.NORM] = _compare_numbers("the norm", job.norms, expected, pair)
        found[CheckName.LOGGED] = _compare_numbers("the logged norm", job.logged, expected, pair)
    else:
        norm = reference.true_norm if is_same_before else job.true_norm
        found[CheckName.NORM] = _compare_numbers("the norm", [norm], reference.true_norm, pair)
    coefficient = reference.coefficient if is_same_before and is_same_after else job.coefficient
    found[CheckName.COEFFICIENT] = _compare_numbers("the coefficient", [coefficient], reference.coefficient, pair)
    found[CheckName.GRADS] = Comparison(_check_gradients(pair, pair.after, "after the clip"))
    return found


def _check_parity(pair: Pair) -> Check:
    """The logged norm has a check of its own."""
    parts = [each.check for name, each in compare_values(pair).items() if each.check and name is not CheckName.LOGGED]
    return max(parts, key=lambda check: check.severity)


def _other_clip(steps: Sequence[tuple[JudgedStep, Pair, Check]]) -> list[Cause]:
    _, pair, check = steps[0]
    job, reference = pair.job, pair.reference
    seen = Cause(CauseKind.UNEXPLAINED, dtype=pair.precision.dtype)
    if (lost := pair.after.is_wrong & ~job.consumed.exists[pair.own]).any():
        return [Cause(CauseKind.LOST_GRADIENT, pair.names(lost))]
    if causes := _miscounted_by_hand(seen, [each for each in steps if each[1].reference.clipped_norm]):
        return causes
    wrong = pair.after.is_wrong & ~pair.before.is_noise
    if not wrong.any() or (pair.after.differences.turn[wrong] > pair.distance[wrong]).any():
        return [dataclasses.replace(seen, evidence=Quoted(CheckName.PARITY, check.message))]
    factors = (job.consumed.norm / job.before.norm)[pair.own][wrong]
    expected = float(np.median((reference.consumed.norm / reference.before.norm)[pair.theirs][wrong]))
    evidence = OtherCoefficient(float(factors.min()), float(factors.max()), expected)
    is_all = wrong[pair.has_gradient & ~pair.before.is_noise].all()
    seen = dataclasses.replace(seen, factor=float(np.median(factors)) / expected, evidence=evidence)
    if is_all and math.isclose(evidence.lowest, evidence.highest, rel_tol=pair.coefficient_bound):
        is_unscaled = math.isclose(evidence.lowest, 1, rel_tol=1e-6)
        return [dataclasses.replace(seen, kind=CauseKind.NOT_SCALED if is_unscaled else CauseKind.THRESHOLD)]
    return [dataclasses.replace(seen, kind=CauseKind.UNEVEN, parameters=pair.names(wrong))]


def _miscounted_by_hand(seen: Cause, steps: Sequence[tuple[JudgedStep, Pair, Check]]) -> list[Cause]:
    """The norm that the reference's clip leaves is max_norm, and so each rank's factor shows the norm that it used."""
    clippings, left = [], []
    for judged, pair, _ in steps:
        if len(judged.clippings) != 1 or judged.clippings[0].clipping.max_norm is not None or pair.job.norms:
            return []
        assert pair.reference.clipped_norm is not None
        clippings.append(judged.clippings[0].clipping)
        left.append(pair.reference.clipped_norm.values)
    for p in NORMS if clippings else ():
        factors = [np.where(each.factors < 1, each.factors, math.nan) for each in clippings]
        norms = [limit[p] / own for limit, own in zip(left, factors, strict=True)]
        if not math.isnan(left[0][p]) and (causes := infer(seen, clippings, p, norms)):
            return causes
    return []
