"""`clipcheck repro`: a short script that shows one failure, for pasting into a bug report."""

from pathlib import Path

import jinja2

from clipcheck.core.errors import InputError, suggest
from clipcheck.core.floats import FORMATS, torch_name
from clipcheck.core.results import BAD, ImplRecord, Result, Run
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.cases import Draw, PlantedCase
from clipcheck.fixtures.planted.job import Input, call_arguments
from clipcheck.fixtures.planted.plan import params_of, plan_of
from clipcheck.fixtures.planted.values import expected_of, plant
from clipcheck.reports.reading import Results
from clipcheck.repro import code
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
    draws = case.recipe.draws
    plantings = [plant(case, draw, run.seed) for draw in draws]
    expected = [expected_of(case, draw, planted, eps) for draw, planted in zip(draws, plantings, strict=True)]
    params = params_of(case, Draw())
    memories = {param.name: case.recipe.memory_of(plan.specs[number], number) for number, param in enumerate(params)}
    meshes = code.Meshes(plan)
    source, _, attribute = (declared.target or result.impl).rpartition(":")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        literal=code.literal, placement=code.placement, comment=lambda text: " ".join(str(text).split())
    )
    return environment.get_template("script.py.jinja").render(
        run=run,
        result=result,
        case=case,
        recipe=case.recipe,
        features=set(result.features),
        params=[(param, torch_name(param.dtype, param.is_complex), meshes.of(param)) for param in params],
        meshes=meshes.lines,
        has_own_meshes=any("DeviceMesh" in line for line in meshes.lines),
        memories={name: memory for name, memory in memories.items() if memory != "contiguous"},
        frozen=[param.name for param, spec in zip(params, plan.specs, strict=True) if spec.frozen],
        weights=code.weights(params, plan.specs),
        draws_its_own=bool(case.recipe.specs) and plan.size > code.MOST_SPELT_OUT,
        arrangement=plan.arrangement,
        calls=[code.call(case, planting) for planting in plantings],
        eps=eps,
        norm_type=call_arguments(case, Input({}, 1.0))[1],
        bound=max(call.bounds.element(call.dtype) for call in expected),
        larger_dtype=FORMATS[case.dtype.rpartition("+")[2]].torch_name,
        kind=result.impl if result.impl in CALLED_DIRECTLY else declared.kind,
        arguments=_arguments(declared),
        is_local=declared.target in ("", result.impl),
        source=source,
        attribute=attribute,
    )
