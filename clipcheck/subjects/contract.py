"""Says whether a case is outside an implementation's contract, and what would get it judged.

Reports group cases by the reason, so each reason says what kind of case it is, and nothing of the single case.
"""

from collections.abc import Collection, Iterator

from clipcheck.api import Case, Implementation, Trainer
from clipcheck.core.features import FEATURES, OPTIONAL_STEP_FEATURES
from clipcheck.core.outcome import NotJudged
from clipcheck.subjects.binding import OPTIONAL_KEYWORDS
from clipcheck.subjects.loading import load
from clipcheck.subjects.naming import Subject

_Obstacles = Iterator[tuple[str, str]]
"""Each is a reason and the way past it. The one that takes the largest change comes first."""


def why_unsupported(subject: Subject, case: Case) -> NotJudged | None:
    """Return why the case is outside the implementation's contract, or None if it is inside."""
    loaded = load(subject)
    instance = loaded.make()
    if loaded.kind == "function":
        obstacles = _of_function(case, loaded.keywords)
    elif loaded.kind == "clipper":
        obstacles = _of_clipper(case, loaded.keywords, instance.measures)
    else:
        obstacles = _of_trainer(case, instance)
    obstacle = next(obstacles, None) or next(_declared(case, instance), None)
    return NotJudged("unsupported", obstacle[0], unlock=obstacle[1]) if obstacle else None


def _of_function(case: Case, keywords: Collection[str]) -> _Obstacles:
    if "plain-shards" in case.features:
        kind = "experts" if "experts" in case.features else "shards"
        yield (
            f"plain-tensor {kind}: a bare function cannot know that a plain tensor is a shard",
            "Write a Clipper, which is told so in `context.facts`.",
        )
    if "tied" in case.features:
        yield (
            "tied weights: a bare function cannot know that a weight is tied across stages",
            "Write a Clipper, which is told so in `context.facts`.",
        )
    if "measure-only" in case.features:
        yield (
            "max_norm=None: a bare function cannot declare a measure-only mode",
            "If it has one, write a Clipper with `measures = True`.",
        )
    if "pipeline" in case.features and "pp_mesh" not in keywords:
        yield "pipeline stages: its signature does not name pp_mesh", "Name `pp_mesh` in the signature."
    yield from _of_keywords(case, keywords)


def _of_clipper(case: Case, keywords: Collection[str], measures: bool) -> _Obstacles:
    if "measure-only" in case.features and not measures:
        yield "max_norm=None: it does not declare a measure-only mode", "If it has one, set `measures = True`."
    yield from _of_keywords(case, keywords)


def _of_keywords(case: Case, keywords: Collection[str]) -> _Obstacles:
    for keyword in OPTIONAL_KEYWORDS:
        if keyword in case.features and keyword not in keywords:
            reason = f"calls that pass {keyword}: its signature does not name {keyword}"
            yield reason, f"Name `{keyword}` in the signature."


def _of_trainer(case: Case, trainer: Trainer) -> _Obstacles:
    if "torch-trainer" in case.features and "torch-trainer" not in trainer.handles:
        yield (
            f"{FEATURES['torch-trainer']}: the trainer takes its own steps",
            "Test its clip by itself too, as a function or a Clipper.",
        )
    for need in (*case.layout, *(feature for feature in OPTIONAL_STEP_FEATURES if feature in case.features)):
        if need not in trainer.handles:
            kind = "layouts" if need in case.layout else "steps"
            yield (
                f"{kind} with {need}: the trainer does not handle {need}",
                f'Support it, and add "{need}" to `handles`.',
            )


def _declared(case: Case, instance: Implementation) -> _Obstacles:
    reason = instance.unsupported(case)
    if not reason:
        return
    for feature, why in instance.limits.items():
        if feature in case.features and why == reason:
            yield f"{FEATURES[feature]}: {why}", f'Support it, and remove "{feature}" from the adapter\'s `limits`.'
    yield str(reason), "Support it, and let the adapter's `unsupported` return None."
