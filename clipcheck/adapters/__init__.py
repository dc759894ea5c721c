"""The implementations that `--impl` knows by name. Each module is imported only when chosen."""

from typing import NamedTuple


class Adapter(NamedTuple):
    target: str
    module: str = "torch"
    """A top-level module whose presence means that the framework is installed."""
    install: str = ""


ADAPTERS = {
    "control": Adapter("clipcheck.adapters.control:Control"),
    "torch": Adapter("clipcheck.adapters.torch_utils:TorchUtils"),
}
DEFAULTS = ("control", "torch")
