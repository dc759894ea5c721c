"""The clip functions that the recorder knows, and how to read the arguments of a call."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

Arguments = dict[str, Any]


class Request(NamedTuple):
    """What a call asks of a clip."""

    function: str
    parameters: list[Tensor] | None = None
    """None stands for all that the optimizers hold."""
    max_norm: Any = None
    norm_type: Any = None
    given_norm: Any = None
    loss_scale: float = 1.0
    """An engine's own scale, which both the gradients and the given norm carry."""


_PARAMETERS = ("parameters", "params", "model", "model_parts", "module")
_MAX_NORM = ("max_norm", "max_grad_norm", "max_gradient_norm", "grad_clip", "clip_grad", "clip_norm", "threshold")
_NORM_TYPE = ("norm_type", "p", "ord")
_GIVEN_NORM = ("total_norm", "global_norm")


def _first(arguments: Arguments, names: tuple[str, ...]) -> Any:
    return next((arguments[name] for name in names if name in arguments), None)


def _tensors(given: Any) -> list[Tensor] | None:
    """Return the parameters in an argument, or None if it holds something else."""
    if isinstance(given, Tensor | nn.Module):
        given = [given]
    if not isinstance(given, list | tuple | set) or not all(isinstance(each, Tensor | nn.Module) for each in given):
        return None
    return [own for each in given for own in (each.parameters() if isinstance(each, nn.Module) else [each])]


def by_names(function: str, arguments: Arguments) -> Request:
    """Read the arguments by their usual names. Failing that, a function's only number is its max_norm."""
    max_norm = _first(arguments, _MAX_NORM)
    if not arguments.keys() & set(_MAX_NORM):
        others = [value for name, value in arguments.items() if name not in (*_NORM_TYPE, *_GIVEN_NORM, "eps")]
        candidates = [each for each in others if isinstance(each, numbers.Real) and not isinstance(each, bool)]
        max_norm = candidates[0] if len(candidates) == 1 else None
    elif max_norm is None:
        max_norm = math.inf
    parameters = _tensors(_first(arguments, _PARAMETERS))
    return Request(function, parameters, max_norm, _first(arguments, _NORM_TYPE), _first(arguments, _GIVEN_NORM))


def _l2(function: str, arguments: Arguments) -> Request:
    return by_names(function, arguments)._replace(norm_type=2)


def _fsdp1(function: str, arguments: Arguments) -> Request:
    return by_names(function, arguments)._replace(parameters=list(arguments["self"].parameters()))


def _transformers(function: str, arguments: Arguments) -> Request:
    return _l2(function, arguments)._replace(max_norm=arguments["self"].args.max_grad_norm)


def _torchrec(function: str, arguments: Arguments) -> Request:
    optimizer = arguments["self"]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return Request(function, parameters, optimizer._max_gradient, optimizer._norm_type)


def _deepspeed(function: str, arguments: Arguments) -> Request:
    """Some of these methods have a decorator that hides the names of their arguments."""
    if "args" in arguments:
        arguments = {"self": arguments["args"][0], "total_norm": arguments["args"][-1], **arguments["kwargs"]}
    optimizer = arguments["self"]
    scale = optimizer.loss_scale if hasattr(optimizer, "loss_scale") else optimizer.loss_scale_config.cur_scale
    return Request(function, None, optimizer.clip_grad or math.inf, 2, arguments["total_norm"], float(scale))


class Clip(NamedTuple):
    """Where a clip is defined, and how its calls are read."""

    module: str
    name: str
    read: Callable[[str, Arguments], Request] = by_names


_OLMO = "olmo_core.train.train_module.transformer"
KNOWN = (
    Clip("torch.nn.utils", "clip_grad_norm_"),
    Clip("torch.nn.utils", "clip_grads_with_norm_"),
    Clip("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    Clip("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"),
    Clip("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.clip_grad_norm_", _fsdp1),
    Clip("accelerate.accelerator", "Accelerator.clip_grad_norm_"),
    Clip("d9d.internals.grad_norm", "clip_grad_norm_distributed_"),
    Clip("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.unscale_and_clip_grads", _deepspeed),
    Clip("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer.unscale_and_clip_grads", _deepspeed),
    Clip("deepspeed.runtime.utils", "clip_grad_norm_"),
    Clip("deepspeed.runtime.utils", "clip_tensors_by_global_norm", _l2),
    Clip("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.unscale_and_clip_grads", _deepspeed),
    Clip("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.unscale_and_clip_grads", _deepspeed),
    Clip("megatron.core.optimizer.clip_grads", "clip_grad_by_total_norm_fp32", _l2),
    Clip("nemo_automodel.components.training.utils", "clip_grad_norm"),
    Clip(f"{_OLMO}.pipeline_train_module", "TransformerPipelineTrainModule._clip_grad_norm"),
    Clip(f"{_OLMO}.train_module", "TransformerTrainModule._clip_grad_norm"),
    Clip("torchrec.optim.clipping", "GradientClippingOptimizer.clip_grad_norm_", _torchrec),
    Clip("torchtitan.distributed.utils", "clip_grad_norm_"),
    Clip("transformers.trainer", "Trainer._clip_grad_norm", _transformers),
    Clip("veomni.distributed.clip_grad_norm", "veomni_clip_grad_norm"),
    Clip("verl.utils.fsdp_utils", "fsdp2_clip_grad_norm_"),
)
NORM_FUNCTIONS = (("torch.nn.utils", "get_total_norm"), ("torch.nn.utils.clip_grad", "_get_total_norm"))
"""A job that calls one of these shows the type of the norm that it later gives to a clip."""
BY_VALUE = (("torch.nn.utils", "clip_grad_value_"), ("torch.nn.utils.clip_grad", "clip_grad_value_"))


class Call:
    """The arguments of one call. An iterator of parameters is read, and replaced by one that yields the same."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.arguments: Arguments = {}
        try:
            bound = inspect.signature(function).bind(*args, **kwargs)
        except TypeError:  # the function itself will say so
            return
        seen = {}
        for name, given in bound.arguments.items():
            if name in _PARAMETERS and isinstance(given, Iterator):
                seen[name] = list(given)
                self._replace(given, (each for each in seen[name]))
        bound.apply_defaults()
        self.arguments = {**bound.arguments, **seen}

    def _replace(self, old: Any, new: Any) -> None:
        self.args = tuple(new if each is old else each for each in self.args)
        self.kwargs = {name: new if each is old else each for name, each in self.kwargs.items()}
