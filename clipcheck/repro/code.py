"""Python source for the parts of a planted case: its meshes, its placements and its calls."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clipcheck.core import reference
from clipcheck.core.floats import torch_name
from clipcheck.core.geometry import FLAT, Mesh, Place, whole_mesh
from clipcheck.core.param_layout import ParamLayout
from clipcheck.fixtures.planted.cases import ParamSpec, PlantedCase
from clipcheck.fixtures.planted.job import call_arguments
from clipcheck.fixtures.planted.placing import weight_places
from clipcheck.fixtures.planted.plan import Plan, params_of, plan_of
from clipcheck.fixtures.planted.values import SPARSE_ELEMENTS, Planting, threshold, units

MOST_SPELT_OUT = 200
"""A model that is written out, and has up to this many elements, gets its very values. Others draw their own."""
_SIGNS = "(torch.randint(0, 2, shape) * 2 - 1)"
_DRAWS = {
    "integers": f"torch.randint(1, 9, shape) * {_SIGNS}",
    "powers": f"torch.randint(1, 3, shape) * {_SIGNS}",
    "negative": "-torch.randint(1, 9, shape)",
    "rough": "(torch.rand(shape, dtype=torch.float64) * 16 - 8)",
    "equal": "torch.full(shape, 16)",
    "sparse": f"torch.randint(1, 9, shape) * (torch.rand(shape) * shape[0] < {SPARSE_ELEMENTS})",
    "lone": "torch.zeros(shape)",
    "zeros": "torch.zeros(shape)",
}


def literal(value: Any) -> str:
    """Return the source of a value."""
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def placement(place: Place) -> str:
    """Return the source of a placement."""
    if place.kind == "_StridedShard":
        return f"_StridedShard({place.dim}, split_factor={place.split_factor})"
    if place.reduce_op != "sum":
        return f'Partial("{place.reduce_op}")'
    return str(place) if place.splits else f"{place.kind}()"


class Meshes:
    """The statements that build a case's meshes."""

    def __init__(self, plan: Plan) -> None:
        self.lines: list[str] = []
        self._names = dict(zip(plan.arrangement.meshes, ("mesh", "experts"), strict=False))
        for number, mesh in enumerate(plan.meshes):
            is_whole = mesh == whole_mesh(mesh.grid, mesh.order)
            name = self._names.setdefault(mesh, FLAT if is_whole else f"mesh{number}")
            self.lines += self._building(name, mesh)

    @staticmethod
    def _building(name: str, mesh: Mesh) -> Iterator[str]:
        names, siblings = f"mesh_dim_names={mesh.names}", mesh.siblings().tolist()
        if mesh == whole_mesh(mesh.grid):
            yield f"{name} = init_device_mesh(DEVICE, {list(map(mesh.size, mesh.axes))}, {names})"
        elif len(siblings) == 1:
            yield f"{name} = DeviceMesh(DEVICE, {siblings[0]}, {names})"
        else:
            yield f"{name} = [DeviceMesh(DEVICE, ranks, {names}) for ranks in {siblings}]"
            yield f"{name} = next(each for each in {name} if rank in each.mesh)"

    def of(self, param: ParamLayout) -> str:
        """Return the expression for a parameter's mesh."""
        mesh = param.mesh
        if not mesh.axes:
            return "None"
        if mesh.source == whole_mesh(mesh.grid, mesh.order):
            return f"{self._names[mesh.source]}[{', '.join(map(repr, mesh.axes))}]"
        return self._names[mesh]


def weights(params: Sequence[ParamLayout], specs: Sequence[ParamSpec]) -> dict[str, tuple[str, tuple[Place, ...]]]:
    """Return the dtype and the placements of each parameter that differs in them from its gradient."""
    return {
        param.name: (
            torch_name(spec.weight_dtype or param.dtype, param.is_complex),
            weight_places(spec, param.placement.places),
        )
        for param, spec in zip(params, specs, strict=True)
        if spec.weight_dtype or spec.weight_placement
    }


def call(case: PlantedCase, planting: Planting) -> str:
    """Return the arguments of the script's `check` for one call."""
    plan, given = plan_of(case), planting.inputs[0]
    draw, (limit, norm_type) = given.draw, call_arguments(case, given)
    norm = reference.norm(planting.whole, case.p_of(draw))
    is_relative = threshold(draw.threshold, 7.0, case) != threshold(draw.threshold, 70.0, case)
    max_norm = f"norm * {limit / norm:.9g}" if is_relative and 0 < norm < math.inf else literal(limit)
    absent = {param.name: sorted(param.parts.keys() - param.live) for param in params_of(case, draw)}
    absent = {name: ranks for name, ranks in absent.items() if ranks}
    if not case.recipe.specs:
        weight = next(i for i, span in enumerate(plan.spans) if _special(planting.whole) < span.stop)
        values = planting.whole[plan.spans[weight]]
        special = ", ".join(map(literal, (plan.params[weight].name, _special(values), values[_special(values)].item())))
        drawing = f"lambda shape: {_DRAWS[draw.values]} * 2.0**{draw.exponent}"
        return f"{drawing}, ({special}), lambda norm: {max_norm}, {absent}"
    origins = {param.name: origin for param, origin in zip(plan.params, plan.origins, strict=True)}
    not_passed = [name for name, origin in origins.items() if origin in draw.left_out]
    refill = case.recipe.draws.index(draw) == 1 if draw.refill is None else draw.refill
    whole = [name for name, origin in origins.items() if origin in draw.replicated]
    rest = f", {absent}, {not_passed}, {refill}, {whole}" if absent or refill or whole else ""
    return f"[{', '.join(_wholes(case, planting))}], lambda norm: {max_norm}, {literal(norm_type)}{rest}"


def _special(values: np.ndarray) -> int:
    return int(np.argmax(np.nan_to_num(np.abs(values), nan=np.inf)))


def _wholes(case: PlantedCase, planting: Planting) -> Iterator[str]:
    plan, draw = plan_of(case), planting.inputs[0].draw
    for param, span, unit in zip(params_of(case, draw), plan.spans, units(case, draw), strict=True):
        values = planting.whole[span] if param.is_complex else planting.whole[span].real
        if values.size <= MOST_SPELT_OUT and (plan.size <= MOST_SPELT_OUT or len(param.live) < len(param.parts)):
            dtype = torch_name("fp64", param.is_complex)
            yield f"torch.tensor([{', '.join(map(literal, values.tolist()))}], dtype=torch.{dtype})"
            continue
        kind = draw.values if values.any() else "zeros"
        special = f", {_special(values)}, {literal(values[_special(values)].real.item())}" if values.size else ""
        drawn = f"drawn(lambda shape: {_DRAWS[kind]}, {values.size}, {unit!r}{special})"
        yield f"{drawn} * (1 + 1j)" if param.is_complex else drawn
