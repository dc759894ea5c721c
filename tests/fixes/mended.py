"""`FAULT__METHOD__METHOD` here is that fault of the catalogue, with just those methods put right."""

from clipcheck.adapters.control import Control
from clipcheck.faults import catalogue
from clipcheck.fixtures.trained.trainer import TorchTrainer


def __getattr__(name):
    fault, *methods = name.split("__")
    if not fault or not methods:
        raise AttributeError(name)
    wrong = catalogue()[fault.replace("_", "-")].implementation
    right = TorchTrainer if issubclass(wrong, TorchTrainer) else Control
    members = {method: getattr(right, method) for method in methods if hasattr(right, method)}
    return globals().setdefault(name, type(name, (wrong,), members | {"__module__": __name__}))
