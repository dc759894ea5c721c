"""Turns dropout off in torch's dispatcher, which every way to call it goes through."""

import functools
import os
from collections.abc import Callable
from typing import Any

from clipcheck import torch_private
from clipcheck.aligning.records import DROPOUT_NOTE

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ATTENTIONS = (
    "scaled_dot_product_attention",
    "_scaled_dot_product_attention_math",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_flash_attention_forward",
    "_efficient_attention_forward",
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SWITCHES: dict[str, tuple[str, Any]] = {
    **{f"{name}{form}": ("p", 0.0) for name in _DROPOUTS for form in ("", "_")},
    **dict.fromkeys(_ATTENTIONS, ("dropout_p", 0.0)),
    **{f"{name}.{form}": ("dropout", 0.0) for name in _RECURRENT for form in ("input", "data")},
    **dict.fromkeys(["rrelu", "rrelu_"], ("training", False)),
    "native_dropout": ("train", False),
}
"""For each operator, the argument that turns its noise off, and the value that does."""
_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1")


def _without_noise(name: str, say: Callable[[str], None], kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    switch, off = _SWITCHES[name]
    names = [argument.name for argument in torch_private.schema(torch_private.aten_operator(name)).arguments]
    given = dict(zip(names, args, strict=False))
    if given.get(switch, off) == off or given.get("train") is False or given.get("p") == 0:
        return kernel(*args, **kwargs)
    say(DROPOUT_NOTE)
    return kernel(*(given | {switch: off}).values(), **kwargs)


def turn_off(say: Callable[[str], None]) -> None:
    """Turn it off in this process, for good. `say` gets a note if the job has any."""
    # That cache knows a graph by its Python calls, so it would hand a graph without dropout to the user's real runs.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    for name in _SWITCHES:
        for key in _KEYS:
            torch_private.wrap_kernel(name, key, functools.partial(_without_noise, name, say))
