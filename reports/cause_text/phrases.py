"""Phrases that the sentences of several causes share."""

import math
import re
from collections.abc import Sequence

from clipcheck.core.axes import OTHER_RANKS
from clipcheck.core.evidence import OnlyWith
from clipcheck.core.probing import Trigger

_UNNAMED_DIM = re.compile(r"\bdim(\d+)\b")
_ANY_NUMBER = re.compile(r"(?<![\w.])\d+\.\d+(?:e[+-]?\d+)?")
_LONG_NUMBER = re.compile(r"(?<![\w.])(?=[\d.]{10})\d+\.\d+(?:e[+-]?\d+)?(?!\.?\w)")
_TRIGGERS = {
    Trigger.HISTORY: "earlier calls",
    Trigger.THRESHOLD: "this max_norm",
    Trigger.SCALE: "this scale of gradients",
    Trigger.DTYPE: "this dtype",
    Trigger.MIXED_DTYPES: "bf16 gradients beside fp16 ones",
    Trigger.GENERATOR: "a generator of parameters",
    Trigger.STRING_NORM: 'norm_type="inf"',
    Trigger.INTEGER_ARGUMENTS: "integer arguments",
    Trigger.STRIDED: "non-contiguous gradients",
    Trigger.BUCKET: "gradients that are views of one bucket",
    Trigger.PARTIAL_AVG: "Partial(avg)",
    Trigger.PARTIAL_EXTREME: "Partial(max) or Partial(min)",
    Trigger.RANK_ORDER: "a mesh whose ranks are in another order",
    Trigger.MESH_NAMES: "a mesh whose dims have other names, or none",
    Trigger.COMPLEX: "complex gradients",
    Trigger.WEIGHT_DTYPE: "a gradient whose dtype is not its parameter's",
    Trigger.WEIGHT_PLACEMENT: "a gradient that is sharded otherwise than its parameter",
    Trigger.FROZEN: "a frozen parameter that has a gradient",
    Trigger.SIZE: "a large gradient",
    Trigger.COUNT: "many parameters",
    Trigger.NORM_ORDER: "a norm other than 1, 2, 3 and inf",
}


def number(value: float) -> str:
    """Return a value with six significant digits."""
    return f"{value:.6g}"


def listed(words: Sequence[str], most: int = 3) -> str:
    """Return words such as 'a, b and c' or 'a, b, c and 3 more'."""
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def steps_in_words(numbers: Sequence[int]) -> str:
    """Return words such as 'step 1', 'steps 1 to 3' or 'steps 1, 2 and 5'."""
    if len(numbers) == 1:
        return f"step {numbers[0]}"
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"steps {numbers[0]} to {numbers[-1]}"
    return f"steps {listed(list(map(str, numbers)), 5)}"


def microbatches_in_words(indices: Sequence[int], total: int) -> str:
    """Return words such as 'microbatch 1, 2 of 3', for microbatches that are counted from 0."""
    if len(indices) > 4 and indices[-1] - indices[0] == len(indices) - 1:
        return f"microbatches {indices[0] + 1} to {indices[-1] + 1} of {total}"
    return f"microbatch {', '.join(str(index + 1) for index in indices)} of {total}"


def some(names: Sequence[str], most: int = 2) -> str:
    """Return words such as '`a`, `b` and 3 more'."""
    return listed([f"`{name}`" for name in names], most)


def axis_name(axis: str) -> str:
    """Return an axis as the job names it, or words for one to which only clipcheck has given a name."""
    if axis == OTHER_RANKS:
        return "the process group"
    return _unnamed_dims(axis) if _UNNAMED_DIM.fullmatch(axis) else f"`{axis}`"


def placement_words(placement: str) -> str:
    """Return a placement, with words for the axes that have no name."""
    return _unnamed_dims(placement)


def _unnamed_dims(text: str) -> str:
    return _UNNAMED_DIM.sub(r"mesh dim \1", text)


def mesh_words(mesh: Sequence[tuple[str, int]]) -> str:
    """Return words such as 'fsdp 2 × tp 2'. An axis that has no name is given by its size alone."""
    is_unnamed = [axis == OTHER_RANKS or _UNNAMED_DIM.fullmatch(axis) for axis, _ in mesh]
    sizes = [str(size) if bare else f"{axis} {size}" for (axis, size), bare in zip(mesh, is_unnamed, strict=True)]
    return " × ".join(sizes) or "1"


def with_few_digits(text: str) -> str:
    """Round the long numbers of a text to as few digits, from 6 up, as keep different ones apart."""
    values = {float(long) for long in _LONG_NUMBER.findall(text)}
    short = {float(other) for other in _ANY_NUMBER.findall(text)} - values
    for digits in range(6, 18):
        rounded = {float(f"{value:.{digits}g}") for value in values}
        if len(rounded) == len(values) and rounded.isdisjoint(short):
            break
    return _LONG_NUMBER.sub(lambda long: f"{float(long[0]):.{digits}g}", text)


def axis_product(axes: Sequence[str]) -> str:
    """Return words such as '`ddp` × `fsdp`'."""
    return " × ".join(map(axis_name, axes))


def norm_name(p: float) -> str:
    """Return 'inf', 'L2' and so on."""
    return "inf" if math.isinf(p) else f"L{p:g}"


def trigger_name(evidence: OnlyWith) -> str:
    """Return the words for what is unusual about a call."""
    if evidence.trigger is Trigger.KEYWORDS:
        return ", ".join(f"{name}={value}" for name, value in evidence.keywords)
    return _TRIGGERS[evidence.trigger]


def capitalised(text: str) -> str:
    """Return the text with a capital first letter, and the rest as it is."""
    return text[:1].upper() + text[1:]


def no_known_cause(seen: str) -> str:
    """Return the sentence of an unexplained failure."""
    return f"No known cause fits the evidence: {seen.rstrip('. ')}."
