"""What is known of a user's script, so that a fix can be given in its terms."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Call(enum.StrEnum):
    """The calls of a step whose file and line are recorded."""

    BACKWARD = "backward"
    CLIP = "clip"
    STEP = "step"


class Wrapper(enum.StrEnum):
    """What reduces a model's gradients."""

    DDP = "DDP"
    FSDP1 = "FSDP1"
    FSDP2 = "FSDP2"
    DEEPSPEED = "DeepSpeed"
    MEGATRON = "Megatron"


class Script(NamedTuple):
    """It is empty for a case of the suite, and for a recording of a release that kept none of this."""

    wrappers: frozenset[str] = frozenset()
    sites: Mapping[str, str] = {}
    """Where each `Call` is made, as in 'train.py:42'."""
