"""Every use of a private API of torch. When a release of torch moves one, this is the file to mend.

It must import on every supported torch, so whatever only some versions have is looked up inside a function. The
internals that `clipcheck.sim` replaces, rather than calls, stay there. tests/project/test_private_apis.py lists them.
"""

import contextlib
import copy
import functools
import importlib
import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed import _functional_collectives, distributed_c10d
from torch.distributed.tensor import DTensor, Placement, _redistribute
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree

Operator = OpOverload
"""This is the type of one overload of an operator, such as `torch.ops.aten.add.Tensor`."""

GROUP_MAKERS = frozenset({"new_group", "split_group", "_new_process_group_helper"})
"""These are the names of the functions in which torch makes a process group."""

REWRAPPING_NODES = ("_ToTorchTensorBackward", "_FromTorchTensorBackward")
"""These are the autograd nodes that only turn a DTensor into a plain tensor, or back."""

FOREACH_MUL = "_foreach_mul_"
"""This is the name of the function that scales a list of tensors in place."""


# DTensors


def local(tensor: Tensor) -> Tensor:
    """Return this rank's elements. Unlike `to_local`, this does not touch autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def awaited(tensor: Tensor) -> Tensor:
    """Return the plain tensor that a functional collective has made, and any other tensor as it is."""
    return tensor.trigger_wait() if isinstance(tensor, _functional_collectives.AsyncCollectiveTensor) else tensor


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the tensor inside a subclass that only wraps it, as torchao's do for FSDP, and any other as it is."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else tensor


def dtensor_state(tensor: DTensor) -> Any:
    """Return the local tensor and the placements, which an in-place operation can replace."""
    return tensor._local_tensor, tensor._spec


def restore_dtensor_state(tensor: DTensor, state: Any) -> None:
    """Put back what `dtensor_state` returned."""
    tensor._local_tensor, tensor._spec = state


def dtensor_like(template: DTensor, values: Tensor) -> DTensor:
    """Return a DTensor that lies as `template` does, around other local values. It costs a fraction of `from_local`."""
    kind: Any = DTensor
    return kind(values, copy.copy(template._spec), requires_grad=False)


def as_parameter(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Return what `nn.Parameter` would. That detaches a DTensor first, which is slow to plan for each new shape."""
    if not isinstance(tensor, DTensor):
        return torch.nn.Parameter(tensor, requires_grad)
    parameter: Any = tensor.requires_grad_(requires_grad)
    parameter._is_param = True
    return parameter


def strided_shard(dim: int, split_factor: int) -> Placement:
    """Return the placement that FSDP gives a dim which tensor parallelism has already split."""
    return _StridedShard(dim, split_factor=split_factor)


def forget_redistribution_plans() -> None:
    """Clear DTensor's cache of the steps that lead from one set of placements to another."""
    _redistribute._gen_transform_infos.cache_clear()


# Process groups and collectives


def process_groups() -> list[dist.ProcessGroup]:
    """Return every process group that this rank has made and not destroyed."""
    return list(distributed_c10d._world.pg_names)


def default_store() -> Any:
    """Return the key-value store that all the ranks share."""
    return distributed_c10d._get_default_store()


def named_groups() -> list[tuple[dist.ProcessGroup, str, list[int]]]:
    """Return each process group with its name and its global ranks. Any thread may call this."""
    world = distributed_c10d._world
    return [(group, name, list(world.pg_group_ranks.get(group, ()))) for group, name in list(world.pg_names.items())]


def sequence_number(group: Any) -> int:
    """Return how many operations this rank has issued on the group, or 0 if no backend counts them."""
    # A group such as "cpu:gloo" has no number of its own, and a "fake" backend has none at all.
    with contextlib.suppress(RuntimeError):
        return group._get_sequence_number_for_group()
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            return group._get_backend(device)._get_sequence_number_for_group()
    return 0


COMMUNICATING_OPERATORS = tuple(
    each.name.removeprefix("c10d::")
    for each in torch._C._jit_get_all_schemas()
    if each.name.startswith("c10d::") and each.returns and str(each.returns[-1].type).endswith(".Work")
)
"""These are the names of c10d's operators for collectives, sends and receives."""


@contextlib.contextmanager
def _watch(namespace: str, names: Sequence[str], note: Callable[[Operator, Sequence[Any]], None]) -> Iterator[None]:
    """Show `note` each call of some operators, and then run it as usual.

    The kernels are put under a dispatch key that every call passes just above the backend. Unlike a dispatch mode,
    they touch no other operator, and neither DTensor nor the compiler behaves differently for them.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    thread = threading.local()

    @torch.compiler.disable
    def kernel(operator: Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = getattr(thread, "is_inside", False)  # a call that is staged through the host makes a second one
        thread.is_inside = True
        try:
            with without_torch_function():
                if not is_nested:
                    note(operator, args)
                return operator.redispatch(keys & below, *args, **kwargs)
        finally:
            thread.is_inside = is_nested

    with torch.library._scoped_library(namespace, "IMPL") as library:
        for name in names:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            library.impl(name, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
        yield


def watch_collectives(note: Callable[[dist.ProcessGroup, Sequence[Any]], None]) -> contextlib.AbstractContextManager:
    """Return a context in which `note` sees the group and arguments of every collective, compiled ones included."""

    def with_group(operator: Operator, args: Sequence[Any]) -> None:
        names = [argument.name for argument in operator._schema.arguments]
        note(dist.ProcessGroup.unbox(args[names.index("process_group")]), args)

    return _watch("c10d", COMMUNICATING_OPERATORS, with_group)


def watch_exchanges(note: Callable[[int], None]) -> contextlib.AbstractContextManager:
    """Return a context in which `note` sees how many elements this rank gives to each collective but a broadcast."""

    def count(operator: Operator, args: Sequence[Any]) -> None:
        sizes = [sum(leaf.numel() for leaf in tree_leaves(given) if isinstance(leaf, Tensor)) for given in args]
        note(min(filter(None, sizes), default=0) if "gather" in operator._schema.name else max(sizes))

    names = [name for name in COMMUNICATING_OPERATORS if not name.startswith(("broadcast", "barrier", "recv"))]
    return _watch("c10d", names, count)


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the backend that carries the group's tensors on that type of device, or None if it has none."""
    return group._get_backend(device) if device in group._device_types else None


def backend_timeout(options: Any) -> timedelta:
    """Return the timeout that torch has set on a backend's options."""
    return options._timeout


def register_as_nccl(make_backend: Callable[..., Any]) -> None:
    """Register a maker of backends as NCCL. Before torch 2.14, NCCL is not registered, and this does nothing."""
    if hasattr(dist.Backend, "_ensure_backend_registered"):
        options: dict[str, Any] = {"devices": ["cuda"], "_backend_type": dist.ProcessGroup.BackendType.NCCL}
        dist.Backend.register_backend("nccl", make_backend, **options)


def reduction_option_types() -> list[Any]:
    """Return the classes of c10d's options that carry a `reduceOp`."""
    names = ("AllreduceOptions", "AllreduceCoalescedOptions", "ReduceOptions", "ReduceScatterOptions")
    return [getattr(torch._C._distributed_c10d, name) for name in names]


def work_from_future(future: torch.futures.Future) -> dist.Work:
    """Return a work that completes with the future, and gives its result."""
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def all_to_all(tensor: Tensor, received: list[int] | None, sent: list[int] | None, group: dist.ProcessGroup) -> Tensor:
    """Exchange rows of a tensor among the group's ranks, under autograd, and wait for the result."""
    result = _functional_collectives.all_to_all_single_autograd(tensor.contiguous(), received, sent, group)
    return result.wait() if hasattr(result, "wait") else _functional_collectives.wait_tensor(result)


# Training


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the tensors, one for each device, by which the scaler will decide whether to skip the step."""
    return list(scaler._found_inf_per_device(optimizer).values())


def pipeline_stage(*args: Any, **kwargs: Any) -> Any:
    """Return a `PipelineStage` that greets its neighbours with float32 tensors.

    torch 2.9 sends an int64 and expects a float32 in return, which makes gloo abort.
    """
    from torch.distributed.pipelining import PipelineStage

    class Float32Stage(PipelineStage):
        def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
            greetings = super()._get_init_p2p_neighbors_ops()
            for greeting in greetings:
                greeting.tensor = greeting.tensor.float()
            return greetings

    return Float32Stage(*args, **kwargs)


def hybrid_shard_grad_op() -> Any:
    """Return FSDP1's strategy that applies SHARD_GRAD_OP within each replica."""
    from torch.distributed.fsdp import ShardingStrategy

    return ShardingStrategy._HYBRID_SHARD_ZERO2


# The state of the process


def import_dynamo() -> None:
    """Import torch's compiler front end, which DTensor otherwise imports when it is first used."""
    importlib.import_module("torch._dynamo")


def cuda_is_in_bad_fork() -> bool:
    """Return whether this process was forked from one that had already initialised CUDA."""
    return torch.cuda._is_in_bad_fork()


def prefer_deterministic_kernels(enabled: bool) -> None:
    """Use deterministic kernels where torch has them. Unlike the public switch, this does not import Inductor."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=enabled)


def dispatch_mode_count() -> int:
    """Return how many `TorchDispatchMode`s are active."""
    return torch._C._len_torch_dispatch_stack()


def function_mode_count() -> int:
    """Return how many `TorchFunctionMode`s are active."""
    return torch._C._len_torch_function_stack()


# Operators and kernels


def tree_leaves(tree: Any) -> list[Any]:
    """Return the values inside nested lists, tuples and dicts."""
    return _pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of nested lists, tuples and dicts, with the function applied to each tensor."""
    return _pytree.tree_map_only(Tensor, function, tree)


def map_trees(function: Callable[..., Any], *trees: Any) -> Any:
    """Return a tree like the given ones, in which each leaf is the function of their leaves at that place."""
    return _pytree.tree_map(function, *trees)


@functools.cache
def aten_operator(name: str) -> Operator:
    """Return the operator of a name such as "add.Tensor"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def schema(operator: Operator) -> Any:
    """Return the operator's schema, which lists its `arguments` and `returns`."""
    return operator._schema


def takes_numbers_as_tensors(operator: Operator) -> bool:
    """Return whether Python numbers may be passed for the operator's tensor arguments."""
    return torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__)


def operators_with_kernels(key: str) -> list[str]:
    """Return the qualified name of each operator that has a kernel of its own under a dispatch key."""
    return torch._C._dispatch_get_registrations_for_dispatch_key(key)


def without_dispatch_key(key: str) -> contextlib.AbstractContextManager:
    """Return a context in which operators skip their kernels under that key."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))


def composite_kernel(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own definition of an operator in terms of others."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def dispatch_key(device_type: str) -> str:
    """Return the name of the dispatch key under which that type of device has its kernels."""
    return torch._C._dispatch_key_for_device(device_type)


def dispatch_keys_of(device: torch.device) -> Any:
    """Return the key set with which `Operator.redispatch` goes straight to a device's kernel."""
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key(device.type)))


_libraries: list[torch.library.Library] = []
"""A library's kernels last only as long as it does."""
_python_kernels: dict[tuple[str, str], Callable[..., Any]] = {}


@functools.cache
def _aten_library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


def _register(library: torch.library.Library, name: str, kernel: Callable[..., Any], key: str, **options: bool) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        library.impl(name, kernel, key, allow_override=True, **options)


def set_kernel(name: str, key: str, kernel: Callable[..., Any]) -> None:
    """Give one of aten's operators a kernel under a dispatch key, for good, in place of any that it has."""
    _python_kernels[name, key] = kernel
    _register(_aten_library(), name, kernel, key)


def set_fallback(key: str, kernel: Callable[..., Any]) -> None:
    """Give every operator that has no kernel under a dispatch key this one."""
    _libraries.append(torch.library.Library("_", "IMPL"))
    _libraries[-1].fallback(kernel, key)


def wrap_kernel(name: str, key: str, wrapper: Callable[..., Any]) -> None:
    """Have one of aten's operators go through `wrapper(kernel, ...)` under a dispatch key, for good."""
    if (name, key) in _python_kernels:  # for a tensor subclass, torch would take the newer kernel for the older
        set_kernel(name, key, functools.partial(wrapper, _python_kernels[name, key]))
        return
    kernel = torch.library.get_kernel(aten_operator(name), key)

    def wrapped(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(kernel.call_boxed, keys), *args, **kwargs)

    _register(_aten_library(), name, wrapped, key, with_keyset=True)


@contextlib.contextmanager
def overriding(kernels: dict[str, Callable[..., Any]], key: str) -> Iterator[None]:
    """Return a context in which some of aten's operators have other kernels under a dispatch key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            _register(library, name, kernel, key)
        yield


def plain_flex_attention(*args: Any) -> tuple[Tensor, ...]:
    """Return the results of flex attention's operator, computed by ordinary ones."""
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args)


def without_torch_function() -> contextlib.AbstractContextManager:
    """Return a context in which no `__torch_function__`, of a mode or of a subclass, is called."""
    return torch._C.DisableTorchFunction()


def below_autograd() -> contextlib.AbstractContextManager:
    """Return a context in which autograd neither records operators nor tracks views and versions."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def to_copy(tensor: Tensor, **options: Any) -> Tensor:
    """Call the operator behind `Tensor.to`, which always copies."""
    return torch.ops.aten._to_copy.default(tensor, **options)


def parses_to_arguments(function: Any) -> bool:
    """Return whether this is the function with which `Module.to` reads its arguments."""
    return function is torch._C._nn._parse_to


def from_dlpack(capsule: Any, like: Tensor) -> Tensor:
    """Return the tensor in a DLPack capsule, with the conjugate and negative bits of `like`, which DLPack drops."""
    tensor = torch._C._from_dlpack(capsule)
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def supports_python_devices() -> bool:
    """Return whether a device can be written in Python, as it can from torch 2.10 on."""
    return hasattr(torch._C, "_acc")


def register_python_device(name: str, module: ModuleType, on_switch: Callable[[], None]) -> None:
    """Give torch's spare backend a name and a counterpart of `torch.cuda`. This needs `supports_python_devices()`.

    `on_switch` is called whenever C++ code switches to the device or back.
    """
    registration = torch.utils.backend_registration

    class Guard(registration._DummyDeviceGuard):
        def type_(self) -> Any:
            on_switch()
            return super().type_()

    registration._setup_privateuseone_for_python_backend(name, module, device_guard=Guard())


# Benchmarks


def continuous_test_class() -> Any:
    """Return `MultiProcContinuousTest`. Importing it freezes torch's backend flags for the whole process."""
    from torch.testing._internal.common_distributed import MultiProcContinuousTest

    return MultiProcContinuousTest


# A user's job, as an audit reads it


def root_mesh(mesh: Any) -> Any:
    """Return the `DeviceMesh` that this one was sliced from, or itself. In torch 2.9 that is kept in a global."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return torch.distributed.device_mesh._mesh_resources.get_root_mesh(mesh)


def fully_shard_policy(module: Any) -> Any:
    """Return the `MixedPrecisionPolicy` of a module that `fully_shard` was applied to."""
    return module._get_fsdp_state()._mp_policy


def fully_shard_parameters(module: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the unsharded and the sharded form of each parameter that such a module has gathered so far."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    managed = [parameter for group in groups if group is not None for parameter in group.fsdp_params]
    return [(one._unsharded_param, one.sharded_param) for one in managed if hasattr(one, "_unsharded_param")]


def is_flat_parameter(tensor: Tensor) -> bool:
    """Return whether this is the tensor into which FSDP1 has flattened some parameters."""
    return hasattr(tensor, "_shard_param_infos")


def unsharded_offsets(flat: Any) -> list[int]:
    """Return where each parameter starts in the whole of a flat one."""
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    return [start for start, is_padding in zip(starts, flat._is_padding_mask, strict=False) if not is_padding]


def is_flattened(parameter: Tensor) -> bool:
    """Return whether FSDP1 manages this parameter."""
    return getattr(parameter, "_fsdp_flattened", False)


def fsdp1_flat_parameter(module: Any) -> tuple[Tensor | None, bool]:
    """Return the flat parameter of an FSDP1 module, if it has one, and whether that is sharded."""
    handle = module._handle
    return (None, False) if handle is None else (handle.flat_param, handle.uses_sharded_strategy)


def fsdp1_replication(module: Any) -> tuple[Any, dist.ProcessGroup | None]:
    """Return the mesh that an FSDP1 module was given and, under a hybrid strategy, the group of its replicas."""
    return module._device_mesh, getattr(module, "_inter_node_pg", None)


def flat_contents(flat: Any) -> list[tuple[Tensor | None, str, tuple[int, ...], tuple[int, ...], int, int, int]]:
    """Describe each parameter in a flat one.

    That is the parameter itself under `use_orig_params`, its name, shape and strides, where this rank's elements
    start in it and in the flat shard, and how many they are.
    """
    originals = flat._params or [None] * len(flat._fqns)
    places = [
        (info.intra_param_start_idx, info.offset_in_shard, info.numel_in_shard) for info in flat._shard_param_infos
    ]
    return [
        (original, name, tuple(shape), tuple(strides), start or 0, offset or 0, count or 0)
        for original, name, shape, strides, (start, offset, count) in zip(
            originals, flat._fqns, flat._shapes, flat._strides, places, strict=True
        )
    ]


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Return whether an enabled scaler has ever scaled a loss."""
    return scaler._scale is not None


def unscaled_optimizer_ids(scaler: torch.amp.GradScaler) -> set[int]:
    """Return the `id` of each optimizer whose gradients the scaler has unscaled since its last update."""
    ready = torch.amp.grad_scaler.OptState.READY
    return {key for key, state in scaler._per_optimizer_states.items() if state["stage"] is not ready}


def before_any_scaler_changes(listener: Callable[[Any], None]) -> contextlib.AbstractContextManager:
    """Return a context in which every scaler goes to the listener before it unscales, steps or updates."""
    from unittest import mock

    check = torch.amp.GradScaler._check_scale_growth_tracker

    def tell(scaler: torch.amp.GradScaler, funcname: str) -> Any:
        listener(scaler)
        return check(scaler, funcname)

    return mock.patch.object(torch.amp.GradScaler, "_check_scale_growth_tracker", tell)


def before_unscaling(scaler: Any, listener: Callable[[Any, Tensor], None]) -> contextlib.AbstractContextManager:
    """Return a context in which the listener gets each optimizer, and the factor, before this scaler applies it."""
    from unittest import mock

    unscale = scaler._unscale_grads_

    def tell(optimizer: torch.optim.Optimizer, inv_scale: Tensor, *args: Any, **kwargs: Any) -> Any:
        listener(optimizer, inv_scale)
        return unscale(optimizer, inv_scale, *args, **kwargs)

    return mock.patch.object(scaler, "_unscale_grads_", tell)


def stored_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, coalesced or not, and any other tensor as it is."""
    return tensor._values() if tensor.is_sparse else tensor


# A user's job, as the recorder reads it


def watch_reductions(note: Callable[[Sequence[Any]], None]) -> contextlib.AbstractContextManager:
    """Return a context in which `note` sees the arguments of each operator in which a hand-written norm can end."""
    names = ("linalg_vector_norm", "_foreach_norm.Scalar", "sum", "sum.dim_IntList", "max", "amax", "dot")
    return _watch("aten", names, lambda _, args: note(args))


def without_autocast() -> contextlib.AbstractContextManager:
    """Return a context in which no device's autocast applies."""
    return torch._C._DisableAutocast()


def forward_results(node: Any) -> list[Any]:
    """Return the `shape`, `dtype` and `device` of each result of the operation that an autograd node stands for."""
    return node._input_metadata


def custom_function_of(node: Any) -> type | None:
    """Return the `torch.autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def softmax_dim(node: Any) -> int:
    """Return the dim of a softmax's node. torch shows a negative one as an unsigned number."""
    return (node._saved_dim + 2**63) % 2**64 - 2**63


def loss_reduction(node: Any) -> int:
    """Return the reduction of a loss function's node: 0 for none, 1 for the mean, and 2 for the sum."""
    return node._saved_reduction


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return whether `register_hook` has been called on a tensor."""
    return bool(tensor._backward_hooks)


def version(tensor: Tensor) -> int:
    """Return a number that grows with each write to a tensor, unless that goes through `data`."""
    return tensor._version


def loader_position(iterator: Any) -> tuple[int, int | None]:
    """Return how many batches a DataLoader's iterator has given, and how many it has in all, if that is known."""
    try:
        return iterator._num_yielded, len(iterator._index_sampler)
    except (TypeError, AttributeError, NotImplementedError):
        return 0, None


def uses_tf32(is_convolution: bool) -> bool:
    """Return whether CUDA may round the fp32 inputs of a matrix product, or of a convolution, to TF32."""
    return torch._C._get_fp32_precision_getter("cuda", "conv" if is_convolution else "matmul") == "tf32"


def has_communication_hook(ddp: Any) -> bool:
    """Return whether a DistributedDataParallel has been given a hook that replaces its all-reduce."""
    return bool(ddp._comm_hooks)


def loss_scale(scaler: Any) -> float:
    """Return the scale. Unlike `get_scale`, which the recorder watches, this is no call of the job's."""
    return float(scaler._get_scale_async())


# Hooks in a user's job


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return torch._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))  # it sets attributes


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Have every backward pass go through `wrapper(run, outputs, gradients, ...)`, which is to call `run`."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = functools.partial(wrapper, autograd._engine_run_backward)


def without_the_jobs_wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what a torch function mode, which calls this directly, is to run in place of the function that it got.

    torch's Python functions hand themselves to a mode by name. If the job has put a wrapper under that name, the mode
    gets the wrapper, which has already run.
    """
    if type(function) is not FunctionType or _is_ours_or_torchs(function.__globals__):
        return function
    dispatcher = sys._getframe(2)
    caller = dispatcher.f_back
    if dispatcher.f_code is not torch.overrides.handle_torch_function.__code__ or caller is None:
        return function
    code = caller.f_code
    if code.co_freevars or code.co_kwonlyargcount or not _is_ours_or_torchs(caller.f_globals):
        return function
    given = tuple(caller.f_locals[name] for name in code.co_varnames[: code.co_argcount])
    return FunctionType(code, caller.f_globals, argdefs=given)


def _is_ours_or_torchs(module_globals: dict[str, Any]) -> bool:
    return module_globals.get("__name__", "").partition(".")[0] in ("torch", "clipcheck")


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def next_sequence_number() -> int:
    """Return the number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number_of(node: Any) -> int:
    """Return the number of an autograd node. That of a leaf is the highest there is."""
    return node._sequence_nr()


def wrap_loader_next(wrapper: Callable[[Any, Any], Any]) -> None:
    """Have `wrapper(fetch, iterator)` give each batch of every DataLoader, where `fetch(iterator)` gives its own."""
    kind: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    fetch = kind.__next__
    kind.__next__ = lambda iterator: wrapper(fetch, iterator)


def dataset_of(iterator: Any) -> Any:
    """Return the dataset that a DataLoader's iterator reads."""
    return iterator._dataset


def place_function_mode(mode: Any, is_wanted: bool) -> None:
    """Put a `TorchFunctionMode` under those that are active, or take it out, so that their blocks end as usual."""
    from torch.utils._device import DeviceContext

    modes = [torch._C._pop_torch_function_stack() for _ in range(function_mode_count())][::-1]
    modes = [other for other in modes if other is not mode]
    if is_wanted:  # a default device insists on being the lowest
        modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), mode)
    for other in modes:
        torch._C._push_on_torch_function_stack(other)


def is_persistent(module: Any, buffer: str) -> bool:
    """Return whether a module's buffer is part of its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set
