"""Reads an optimizer: the settings of its groups, how many steps it has counted, and which it has skipped."""

import numbers
from typing import Any

from torch import Tensor

from clipcheck.capture.returned import as_number
from clipcheck.core.recording_format import Line
from clipcheck.recording.rank.writing import RankWriter

_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps", "amsgrad", "maximize")
_MOST_KEPT_FLAGS = 1024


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


class Overflows:
    """Keeps a fused optimizer's flags from the steps that are not recorded. Reading each would wait for the GPU."""

    def __init__(self, writer: RankWriter) -> None:
        self._writer = writer
        self._flags: dict[int, Any] = {}

    def keep(self, step: int, flag: Any) -> None:
        """Keep the flag by which the optimizer skips a step."""
        self._flags[step] = flag
        if len(self._flags) >= _MOST_KEPT_FLAGS:
            self.write()

    def write(self) -> None:
        """Write the steps that were skipped."""
        flags, self._flags = self._flags, {}
        for step, flag in flags.items():
            if as_number(flag):
                self._writer.write(Line(skipped=step))
