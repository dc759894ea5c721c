"""Finds the parameters in what the user passes as a model, and names them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from clipcheck.core.errors import InputError

_WRAPPERS = re.compile(
    r"^(module\.|_dmp_wrapped_module\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_FORMS = "Pass a module, a list of modules, or model.named_parameters()."


def unwrapped_name(name: str) -> str:
    """Return a parameter's name without what DDP, FSDP, torch.compile and checkpointing add."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def modules_in(model: Any) -> list[nn.Module]:
    """Return every module of a model that `named_tensors` has accepted."""
    items = [model] if isinstance(model, nn.Module) else model
    return [module for item in items if isinstance(item, nn.Module) for module in item.modules()]


def named_tensors(model: Any, argument: str, aliases: bool = False) -> dict[str, Tensor]:
    """Return the parameters by unique names. One that has several names comes once, unless `aliases` is set."""
    named: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, tensor in _listed(model, argument, aliases):
        if id(tensor) in seen and not aliases:
            continue
        seen.add(id(tensor))
        unique, number = unwrapped_name(name), 1
        while unique in named:
            number += 1
            unique = f"{unwrapped_name(name)} (part {number})"
        named[unique] = tensor
    return named


def _listed(model: Any, argument: str, aliases: bool) -> list[tuple[str, Tensor]]:
    if isinstance(model, nn.Module):
        model = [model]
    elif isinstance(model, Mapping):
        model = model.items()
    elif isinstance(model, str | Tensor) or not isinstance(model, Iterable):
        raise InputError(f"{argument} is a {type(model).__name__}. {_FORMS}")
    listed: list[tuple[str, Tensor]] = []
    for number, item in enumerate(model):
        if isinstance(item, nn.Module):
            listed += item.named_parameters(remove_duplicate=not aliases)
        elif isinstance(item, Tensor):
            listed.append((f"parameter {number}", item))
        elif isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Tensor):
            listed.append((str(item[0]), item[1]))
        else:
            raise InputError(f"{argument} holds a {type(item).__name__}. {_FORMS}")
    return listed
