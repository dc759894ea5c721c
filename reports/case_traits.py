"""How ordinary a case is, and what sets some failing cases apart from those that passed."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from clipcheck.core.features import RARE_FEATURES
from clipcheck.core.results import GENERATED, RECORDED, Result
from clipcheck.reports import tally
from clipcheck.reports.cause_text.phrases import listed

_ORDINARY_DTYPES = ("fp32", "bf16")
_ORDINARY_VARIANTS = ("basic", "mlp", "transformer", "moe")
_ORDINARY_FEATURES = {
    "training": "in training",
    "accumulation": "with several microbatches",
    "mixed-precision": "under mixed precision",
    "16-bit-reduction": "with a reduction in 16 bits",
    "adam": "with Adam",
    "sgd": "with SGD",
    "experts": "with experts",
    "pipeline": "with a pipeline",
    "sharded": "with sharded gradients",
    "dtensor": "with DTensors",
    "plain": "with plain tensors",
    "replicated": "with replicated gradients",
    "several-meshes": "with several meshes",
    "strided": "with a strided shard",
    "multi-axis-shards": "with shards on several axes",
    "unstrided-multi-axis-shards": "with unstrided shards on several axes",
    "partly-sharded": "with a gradient that is split over only some ranks",
    "cp-replicated": "with parameters replicated over `cp`",
    "dominant": "with a parameter that dominates the norm",
}
"""Everyday jobs have these. Any other feature is awkward. Of two that say the same, the earlier is shown."""
_AWKWARD_FEATURES = {
    "complex": "with complex gradients",
    "partial-extreme": "with Partial(max) or Partial(min)",
    "partial-avg": "with Partial(avg)",
    "unnamed-mesh": "with a mesh without names",
    "own-mesh": "with a mesh that is no slice of the layout's",
    "unsorted-ranks": "with a mesh whose ranks do not ascend",
    "renumbered-ranks": "with a mesh whose ranks are in another order",
    "split-over-replicas": "with shards along an axis of replicas",
    "changing-placement": "with a placement that changes between calls",
    "weight-placement": "with a gradient that is sharded otherwise than its parameter",
    "weight-dtype": "with a gradient whose dtype is not its parameter's",
    "frozen-with-gradient": "with a frozen parameter that has a gradient",
    "channels-last": "with channels-last gradients",
    "many-dims": "with more than four dims",
    "millions": "with over a million elements",
    "fractional-norm": "with a fractional norm",
    "high-norm": "with a norm above 16",
    "changing-norm": "with a norm_type that changes",
    "changing-parameters": "with parameters that change between calls",
    "kept-norm": "with a caller that keeps the norm",
    "overwritten-norm": "with a caller that changes the norm in place",
    "nan": "with a NaN",
    "nonfinite": "with a NaN or an infinity",
    "gradless-rank": "with a rank that has no gradient",
    "empty-shard": "with an empty shard",
    "partial": "with a Partial gradient",
    "tied": "with tied weights",
    "plain-shards": "with sharded plain tensors",
    "plain-shards-beyond-ep": "with plain tensors that are split along an axis other than `ep`",
    "plain-beside-dtensor": "with plain tensors beside DTensors",
    "submeshes": "with submeshes",
    "fsdp-replicated": "with a gradient that FSDP does not shard",
    "frozen": "with frozen parameters",
    "missing-grad": "with a missing gradient",
    "mixed-dtypes": "with mixed dtypes",
    "non-contiguous": "with non-contiguous gradients",
    "generator": "with a generator of parameters",
    "string-norm": 'with norm_type="inf"',
    "zero-max-norm": "with max_norm=0",
    "measure-only": "with max_norm=None",
    "zero-gradients": "with all-zero gradients",
    "unused-on-ranks": "with a parameter that some ranks do not use",
    "unused-on-steps": "with a parameter that a step does not use",
    "short-window": "with a short accumulation window",
    "tokenless-rank": "with a rank that has no valid token",
    "ragged": "with microbatches of different sizes",
    "experts-on-tp": "with experts on `tp`",
    "fp32-reduction": "with a sum over ranks that needs fp32",
    "fp32-accumulation": "with a sum over microbatches that needs fp32",
    "parameter-groups": "with parameter groups",
    "checkpointing": "with activation checkpointing",
    "uneven-tokens": "with uneven token counts",
    "loss-scale": "with a loss scale",
    "cpu-offload": "with CPU offload",
    "foreach": "with foreach passed",
    "error_if_nonfinite": "with error_if_nonfinite passed",
    "torch-trainer": "in a step that only the built-in trainer takes",
}
_FEATURES = _AWKWARD_FEATURES | _ORDINARY_FEATURES
_ORDER = {feature: number for number, feature in enumerate(_FEATURES)}
_MOST_TRAITS = 3


def awkwardness(result: Result) -> int:
    """Return how far a case is from an everyday job. It is 0 for the L2 norm of plain values in fp32 or bf16."""
    score = {"2": 0, "inf": 2}.get(result.norm, 3)
    if result.dtype not in _ORDINARY_DTYPES:
        score += 2
    if result.suite not in ("audit", RECORDED) and result.variant not in _ORDINARY_VARIANTS:
        score += 1
    return score + sum(feature not in _ORDINARY_FEATURES for feature in result.features)


def is_rare(result: Result) -> bool:
    """Return whether training hardly ever meets such an input."""
    return not RARE_FEATURES.isdisjoint(result.features)


def ordinary_first(result: Result) -> tuple:
    """Return a sort key that puts the most ordinary case first, and of those the one with the fewest ranks."""
    has_idle_axis = any(size == 1 for _, size in tally.layout_axes(result.layout))
    size = tally.layout_order(result.layout)[:2]
    plain = ("cp" in result.layout, result.layout, result.suite != "planted", result.dtype != "fp32")
    return awkwardness(result), result.suite == "trained", has_idle_axis, *size, *plain, len(result.features), result.id


class _About(enum.IntEnum):
    """Of two traits that set the same cases apart, the earlier is shown."""

    AWKWARD_FEATURE = enum.auto()
    DTYPE = enum.auto()
    WIDTH = enum.auto()
    NORM = enum.auto()
    AXIS = enum.auto()
    FINITE_NORM = enum.auto()
    ORDINARY_FEATURE = enum.auto()
    VARIANT = enum.auto()


class _CaseTrait(NamedTuple):
    about: _About
    order: int
    words: str
    is_ordinary: bool


def _traits(result: Result) -> set[_CaseTrait]:
    traits = {
        _CaseTrait(_About.DTYPE, 0, f"in {result.dtype}", result.dtype == "fp32"),
        _CaseTrait(_About.NORM, 0, f"with the {tally.norm_title(result.norm)} norm", result.norm == "2"),
    }
    for axis, size in tally.layout_axes(result.layout):
        if size > 1:  # nearly every layout has fsdp, so any other axis says more
            traits.add(_CaseTrait(_About.AXIS, int(axis == "fsdp"), f"with `{axis}`", True))
    if {"fp16", "bf16"} & set(result.dtype.split("+")):
        traits.add(_CaseTrait(_About.WIDTH, 0, "in 16 bits", False))
    if result.norm != "inf":
        traits.add(_CaseTrait(_About.FINITE_NORM, 0, "with a norm other than inf", True))
    is_described = result.suite == GENERATED or ".clips-" in result.variant  # by its features
    if result.variant not in _ORDINARY_VARIANTS and not is_described:
        traits.add(_CaseTrait(_About.VARIANT, 0, f"in the {result.variant} cases", False))
    for feature in result.features:
        if result.suite == GENERATED and feature == "fsdp-replicated":  # shrinking makes it so wherever it can
            continue
        is_ordinary = feature in _ORDINARY_FEATURES
        about = _About.ORDINARY_FEATURE if is_ordinary else _About.AWKWARD_FEATURE
        traits.add(
            _CaseTrait(about, _ORDER.get(feature, len(_ORDER)), _FEATURES.get(feature, f"with {feature}"), is_ordinary)
        )
    return traits


def _neighbourhoods(result: Result) -> set[tuple[str, ...]]:
    """Two cases share one of these if they differ in only one of layout, norm, dtype and variant."""
    parts = (result.layout, result.norm, result.dtype, result.variant)
    return {(*parts[:index], "*", *parts[index + 1 :]) for index in range(len(parts))}


class PassedCases:
    """The cases that an implementation passed, against which its failures are set."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._cases = [(_traits(result), _neighbourhoods(result)) for result in results if result.status == "pass"]

    def contrast(self, failures: Sequence[Result]) -> str:
        """Return what all the failures share and some passed case lacks, as in 'only in 16 bits', or nothing.

        Most cases are L2 and fp32, so a few failures share such ordinary traits by chance. One of those counts only
        against a passed case that differs from a failure in little else.
        """
        near = set().union(*map(_neighbourhoods, failures))
        excluded: dict[_CaseTrait, set[int]] = {}
        for trait in sorted(set.intersection(*map(_traits, failures))):
            excluded[trait] = {
                number
                for number, (traits, neighbourhoods) in enumerate(self._cases)
                if trait not in traits and not (trait.is_ordinary and near.isdisjoint(neighbourhoods))
            }
        # A trait is dropped if the others set the same cases apart. The variant would replace all of them.
        for trait in sorted(excluded, reverse=True):
            others = [
                numbers for other, numbers in excluded.items() if other != trait and other.about is not _About.VARIANT
            ]
            if excluded[trait] <= set().union(*others):
                del excluded[trait]
        return f"only {listed([trait.words for trait in excluded][:_MOST_TRAITS])}" if excluded else ""
