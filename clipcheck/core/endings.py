"""How a run of a user's command ended."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Ending:
    """What became of a launch."""

    how: Literal["finished", "stopped", "failed", "timed out", "interrupted"]
    code: int = 0
    seconds: float = 0.0
    not_simulated: str = ""
    """What the job failed for, if that was something that simulated GPUs cannot do."""
    contents: dict[str, int] = field(default_factory=dict, hash=False)
    """How many lines each rank had written, and which further runs `parity` had made."""

    @property
    def is_orderly(self) -> bool:
        """Whether the job ran to its end, or to the step at which it was to be stopped."""
        return self.how in ("finished", "stopped")
