"""Describes a recorded model to the diagnosis."""

import numpy as np

from clipcheck.core.param_layout import ParamLayout, RankLayout
from clipcheck.judge.joining.steps import RecordedStep


def param_layouts(step: RecordedStep) -> dict[int, ParamLayout]:
    """Return the layout of each parameter that has a gradient, by its number. A part is only empty or not."""
    snapshot, dtypes, model, layouts = step.before, step.dtypes, step.model, {}
    stages = np.array(model.axes.stages)
    shared: dict[bytes, tuple[dict[int, RankLayout], frozenset[int]]] = {}
    order = np.argsort(snapshot.param, kind="stable")
    numbers, starts = np.unique(snapshot.param[order], return_index=True)
    for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
        held = np.full((2, len(stages)), -1)
        held[0, snapshot.rank[rows]] = np.unique(snapshot.slot[rows], return_inverse=True)[1]
        held[1, snapshot.rank[rows]] = snapshot.team[rows]
        if held.tobytes() not in shared:
            shared[held.tobytes()] = _parts(held[0], held[1], stages), frozenset(snapshot.rank[rows].tolist())
        param = model.params[number]
        axes, ranks = model.axes.arranged(param.piece.axes)
        parts, live = shared[held.tobytes()]
        is_expert = "ep" in param.piece.axes
        layouts[number] = ParamLayout(
            param.name, param.shape, dtypes[number], param.placement, axes, ranks, parts, live, is_expert
        )
    return layouts


def _parts(slots: np.ndarray, teams: np.ndarray, stages: np.ndarray) -> dict[int, RankLayout]:
    """A rank of the stage that has none of the parameter holds an empty part, as it does of another rank's experts."""
    parts = {}
    for rank in np.flatnonzero(np.isin(stages, stages[slots >= 0])).tolist():
        team = (rank,) if teams[rank] < 0 else tuple(np.flatnonzero(teams == teams[rank]).tolist())
        parts[rank] = RankLayout((int(slots[rank] >= 0),), None, (int(slots[rank]),), team)
    return parts
