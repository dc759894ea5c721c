"""Reads the settings of an optimizer's groups, and how many steps its state has counted."""

import numbers
from typing import Any

from torch import Tensor

from clipcheck.capture.returned import as_number

_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps", "amsgrad", "maximize")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def settings_of(group: dict[str, Any]) -> dict[str, float]:
    """Return the usual settings that a group has. Each of the betas is one."""
    values: dict[str, Any] = {key: group.get(key) for key in _SETTINGS}
    for index, beta in enumerate(values.pop("betas") or ()):
        values[f"betas[{index}]"] = beta
    return {name: float(value) for name, value in values.items() if _is_number(value)}


def count_of(optimizer: Any) -> int:
    """Return the most steps that Adam's bias correction has counted for a parameter, or 0 if that does not show."""
    states = getattr(optimizer, "state", {})
    kept_in = [*optimizer.param_groups, *(states.values() if isinstance(states, dict) else ())]
    counts = [state.get("step") for state in kept_in if isinstance(state, dict)]
    return max((int(as_number(count) or 0) for count in counts if _is_number(count)), default=0)
