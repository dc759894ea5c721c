"""What code outside the simulator must know of it: the name of its device, and how it says that it lacks something."""

import re

DEVICE_TYPE = "cuda_sim"
"""torch knows the simulated device by this name. Options and results call it "sim"."""

_LACKING = (
    r"NotSimulated: (.+)",
    r"(module 'torch._C' has no attribute '_(?:cuda|nccl)_\w+')",  # a function that a CPU build of torch lacks
    rf"(Could not run '[\w:.]+' with arguments from the '\w*{DEVICE_TYPE}' backend)",
)


def is_simulated(device: object) -> bool:
    """Return whether a torch device, or its type, is the simulated one. Its type also compares equal to "cuda"."""
    return str(device).startswith(DEVICE_TYPE)


def what_is_lacking(errors: str) -> str:
    """Return what some error messages say that simulated GPUs cannot do, or an empty string."""
    for pattern in _LACKING:
        if found := re.search(pattern, errors):
            return found[1].strip()
    return ""
