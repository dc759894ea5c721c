"""`clipcheck repro`: a short script that shows one failure, for pasting into a bug report."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from clipcheck.core.errors import InputError, suggest
from clipcheck.core.floats import FORMATS
from clipcheck.core.geometry import Place
from clipcheck.core.results import BAD, ImplRecord, Result, Run
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.cases import PlantedCase
from clipcheck.fixtures.planted.job import call_arguments
from clipcheck.fixtures.planted.plan import params_of, plan_of
from clipcheck.fixtures.planted.values import expected_of, plant, threshold
from clipcheck.reports.reading import Results
from clipcheck.subjects.binding import CLIPPER_ROLES, FUNCTION_ROLES, Binding

CALLED_DIRECTLY = ("torch", "torchtitan", "d9d", "torchrec", "torchrec-default")
"""The template calls these frameworks itself. Other clippers are classes that need clipcheck to load."""


def find(results: Results, case_id: str, impl: str | None) -> tuple[Run, Result]:
    """Return one result of a case. Without `impl`, it is that of the one implementation that failed the case."""
    matches = [(run, result) for run, result in results if result.id == case_id and impl in (None, result.impl)]
    if not matches:
        hint = suggest(case_id, {result.id for _, result in results})
        whose = f" for {impl}" if impl else ""
        raise InputError(f"the results hold no case {case_id}{whose}.{hint} Copy an id from the report.")
    matches = [match for match in matches if match[1].status in BAD] or matches
    names = sorted({result.impl for _, result in matches})
    if len(names) > 1:
        raise InputError(f"{case_id} has such a result for {' and '.join(names)}. Choose one with --impl.")
    if matches[0][1].status in ("unsupported", "skip"):
        raise InputError(f"{case_id} did not run: {matches[0][1].reason}. Choose a case that failed.")
    return matches[0]


def _literal(value: Any) -> str:
    return f'float("{value}")' if isinstance(value, float) and not np.isfinite(value) else repr(value)


def _placement(place: Place) -> str:
    if place.kind == "_StridedShard":
        return f"_StridedShard({place.dim}, split_factor={place.split_factor})"
    return str(place) if place.splits else f"{place.kind}()"


def _calls(case: PlantedCase, seed: int, eps: float) -> list[dict[str, Any]]:
    """The script draws its own values of the same kind, with the special element in the same place."""
    plan, calls = plan_of(case), []
    for draw in case.recipe.draws:
        planting = plant(case, draw, seed)
        expected = expected_of(case, draw, planting, eps)
        position = int(np.argmax(np.nan_to_num(np.abs(planting.whole), nan=np.inf)))
        weight = next(i for i, span in enumerate(plan.spans) if span.start <= position < span.stop)
        limit = planting.max_norm
        if limit is not None and threshold(draw.threshold, 7.0, case) != threshold(draw.threshold, 70.0, case):
            max_norm = f"norm * {limit / expected.norm:.9g}" if 0 < expected.norm < np.inf else _literal(limit)
        else:
            max_norm = _literal(call_arguments(case, limit)[0])
        absent = {each.name: sorted(each.parts.keys() - each.live) for each in params_of(case, draw)}
        absent = {name: ranks for name, ranks in absent.items() if ranks}
        special = (plan.params[weight].name, position - plan.spans[weight].start, float(planting.whole[position]))
        calls.append({"draw": draw, "special": special, "max_norm": max_norm, "absent": absent, "expected": expected})
    return calls


def _arguments(declared: ImplRecord) -> str:
    """Return the arguments of the script's call, bound as they were in the run."""
    binding = Binding.recorded(CLIPPER_ROLES if declared.kind == "clipper" else FUNCTION_ROLES, declared.keywords)
    positional, keywords = binding.arguments("given", *binding.roles[1:])
    if declared.kind != "clipper" and "pp_mesh" in binding.options:
        keywords["pp_mesh"] = "pp_mesh"
    return ", ".join([*positional, *(f"{name}={value}" for name, value in keywords.items())])


def script(run: Run, result: Result) -> str:
    """Return the script or, for a trained case or an audit, which no short script can hold, the command to rerun."""
    case = registry.find(result.id)
    if case is None and result.suite != "audit":
        raise InputError(f"this version of clipcheck has no case {result.id}. Use the version that wrote the results.")
    if not isinstance(case, PlantedCase):
        return run.rerun_command(result.impl, result.id) + "\n"
    plan, declared = plan_of(case), run.declared(result.impl)
    eps = declared.eps
    calls = _calls(case, run.seed, eps)
    source, _, attribute = (declared.target or result.impl).rpartition(":")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_literal, placement=_placement, comment=lambda text: " ".join(str(text).split()))
    return environment.get_template("script.py.jinja").render(
        run=run,
        result=result,
        case=case,
        recipe=case.recipe,
        features=set(result.features),
        params=[(param, FORMATS[param.dtype].torch_name) for param in params_of(case, case.recipe.draws[0])],
        arrangement=plan.arrangement,
        calls=calls,
        eps=eps,
        norm_type=call_arguments(case, 1.0)[1],
        bound=max(call["expected"].bounds.element(call["expected"].dtype) for call in calls),
        larger_dtype=FORMATS[case.dtype.rpartition("+")[2]].torch_name,
        kind=result.impl if result.impl in CALLED_DIRECTLY else declared.kind,
        arguments=_arguments(declared),
        is_local=declared.target in ("", result.impl),
        source=source,
        attribute=attribute,
    )
