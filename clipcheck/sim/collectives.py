"""Implements NCCL's operations, and refuses what it refuses.

Ranks exchange their inputs, and each computes its own output. Where they disagree on the operation, dtype or
count, NCCL's behaviour is undefined. Here it is an error that says so.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcheck import torch_private
from clipcheck.core.rank_states import CollectiveMismatch, NotSimulated
from clipcheck.core.text import name_ranks
from clipcheck.runners.staging import OperatorCall, Pending, finished
from clipcheck.sim.device import on_host
from clipcheck.sim.wire import Message, Wire

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MAX": torch.fmax,  # these two drop NaN, as NCCL's kernels do
    "MIN": torch.fmin,
}
_REDUCTION_NAMES = {member.value: name for name, member in dist.ReduceOp.RedOpType.__members__.items()}
_premul_factor: Any = 1.0


def watch_premul_factors() -> None:
    """Note PREMUL_SUM's factor whenever the op is put into a call's options, since a kernel cannot read it."""

    def noting(field: property) -> property:
        def write(options: Any, op: Any) -> None:
            global _premul_factor
            field.__set__(options, op)
            _premul_factor = field.__get__(options).__getstate__()[1]

        return property(field.__get__, write)

    for kind in torch_private.reduction_option_types():
        kind.reduceOp = noting(kind.reduceOp)


def _is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor is contiguous in some order of its dimensions."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _require_contiguous(tensors: Sequence[Tensor]) -> None:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    for tensor in tensors:
        if not any(tensor.is_contiguous(memory_format=format) for format in formats):
            raise ValueError("Tensors must be contiguous")


def _require_dense(tensors: Sequence[Tensor]) -> None:
    """From torch 2.16, "nccl" is a new backend, which has one rule for every operation."""
    if all(map(Tensor.is_contiguous, tensors)):
        return
    if torch.__version__ >= "2.16.0.dev0":
        _require_contiguous(tensors)
    if not all(map(_is_dense, tensors)):
        raise ValueError("Tensors must be non-overlapping and dense")


def _memory(tensor: Tensor) -> Tensor:
    """Return a dense tensor's elements in the order that they are stored. NCCL sees only a pointer and a count."""
    host = on_host(tensor.data)
    return host.as_strided((host.numel(),), (1,))


def _divided(tensor: Tensor, ranks: int) -> Tensor:
    """NCCL multiplies by a factor that it has first rounded to the tensor's dtype."""
    return tensor * torch.tensor(1 / ranks, dtype=tensor.dtype)


def _in_words(tensors: Sequence[Tensor]) -> str:
    return " + ".join(f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}" for tensor in tensors)


def _write(tensor: Tensor, values: Tensor) -> None:
    """Fill a member of a list, whatever its strides, as torch does when it copies from a flat buffer."""
    on_host(tensor.data).copy_(values.view(tensor.shape))


def _read(tensor: Tensor) -> Tensor:
    return on_host(tensor.data).reshape(-1)


class _Collective:
    """Carries out one call on one rank. The public methods are named after c10d's operators."""

    def __init__(self, request: OperatorCall, wire: Wire) -> None:
        self._wire = wire
        self._group = request.group
        self._root: int = request.named.get("root_rank", 0)
        self._op = _REDUCTION_NAMES[request.named["reduce_op"].op()] if "reduce_op" in request.named else ""
        if self._op and self._op not in _REDUCTIONS:
            raise ValueError(f"Cannot use ReduceOp.{self._op} with NCCL")

    def _exchange(self, call: str, tensors: list[Tensor]) -> list[list[Tensor]]:
        messages = self._wire.exchange(Message(call, tensors))
        if any(message.call != call for message in messages):
            raise self._mismatch({rank: message.call for rank, message in enumerate(messages)})
        return [message.tensors for message in messages]

    def _mismatch(self, calls: dict[int, str]) -> CollectiveMismatch:
        callers: dict[str, list[int]] = {}
        for rank, call in calls.items():
            callers.setdefault(call, []).append(dist.get_global_rank(self._group, rank))
        return CollectiveMismatch("; ".join(f"{call} on {name_ranks(ranks)}" for call, ranks in callers.items()))

    def _reduce(self, name: str, inputs: list[Tensor]) -> list[Tensor]:
        """Floats are scaled before they are added, in their own dtype, as NCCL does for both ops that scale."""
        call = f"{name} ({self._op}) of {_in_words(inputs)}"
        if self._op == "PREMUL_SUM":
            if not all(tensor.is_floating_point() for tensor in inputs):
                raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
            inputs = [tensor * float(_premul_factor) for tensor in inputs]
        elif self._op == "AVG":
            inputs = [_divided(tensor, self._wire.size) if tensor.is_floating_point() else tensor for tensor in inputs]
        totals = [
            functools.reduce(_REDUCTIONS[self._op], terms) for terms in zip(*self._exchange(call, inputs), strict=True)
        ]
        if self._op == "AVG":
            return [t if t.is_floating_point() else t.div(self._wire.size, rounding_mode="trunc") for t in totals]
        return totals

    def allreduce_(self, tensors: list[Tensor], *_: Any) -> None:
        _require_contiguous(tensors)
        self.allreduce_coalesced_(tensors)

    def allreduce_coalesced_(self, tensors: list[Tensor], *_: Any) -> None:
        _require_dense(tensors)
        for tensor, total in zip(tensors, self._reduce("all_reduce", list(map(_memory, tensors))), strict=True):
            _memory(tensor).copy_(total)

    def reduce_(self, tensors: list[Tensor], *_: Any) -> None:
        _require_contiguous(tensors)
        (total,) = self._reduce(f"reduce to member {self._root}", [_memory(tensors[0])])
        if self._wire.rank == self._root:
            _memory(tensors[0]).copy_(total)

    def reduce_scatter_(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any) -> None:
        _require_contiguous(outputs)
        (total,) = self._reduce("reduce_scatter", [torch.cat(list(map(_read, inputs[0])))])
        _memory(outputs[0]).copy_(total.split([tensor.numel() for tensor in inputs[0]])[self._wire.rank])

    def reduce_scatter_base_(self, output: Tensor, whole: Tensor, *_: Any) -> None:
        self.reduce_scatter_tensor_coalesced_([output], [whole])

    def reduce_scatter_tensor_coalesced_(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
        self._check_wholes(inputs, outputs)
        for output, total in zip(outputs, self._reduce("reduce_scatter", list(map(_memory, inputs))), strict=True):
            _memory(output).copy_(total.view(self._wire.size, output.numel())[self._wire.rank])

    def _check_wholes(self, wholes: list[Tensor], parts: list[Tensor]) -> None:
        _require_dense([*wholes, *parts])
        for whole, part in zip(wholes, parts, strict=True):
            if whole.dtype != part.dtype:
                raise TypeError("output tensor must have the same type as input tensor")
            if whole.numel() != part.numel() * self._wire.size:
                raise ValueError("the larger tensor's size must be world_size times the smaller one's")

    def allgather_(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> None:
        """Unlike gloo, NCCL lets the ranks' tensors differ in size, if every rank's list says so."""
        _require_contiguous(inputs)
        is_even = len({tensor.numel() for tensor in outputs[0]}) == 1
        parts = self._exchange(f"all_gather of {_in_words(inputs if is_even else outputs[0])}", [_memory(inputs[0])])
        self._deliver("all_gather", [part for (part,) in parts], outputs[0])

    def allgather_base_(self, whole: Tensor, part: Tensor, *_: Any) -> None:
        _require_contiguous([whole, part])
        self.allgather_into_tensor_coalesced_([whole], [part])

    def allgather_into_tensor_coalesced_(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
        self._check_wholes(outputs, inputs)
        by_rank = self._exchange(f"all_gather of {_in_words(inputs)}", list(map(_memory, inputs)))
        for output, parts in zip(outputs, zip(*by_rank, strict=True), strict=True):
            _memory(output).copy_(torch.cat(parts))

    def broadcast_(self, tensors: list[Tensor], *_: Any) -> None:
        _require_contiguous(tensors)
        sent = [_memory(tensors[0])] if self._wire.rank == self._root else []
        by_rank = self._exchange(f"broadcast from member {self._root} of {_in_words(tensors)}", sent)
        _memory(tensors[0]).copy_(by_rank[self._root][0])

    def gather_(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> None:
        _require_dense(inputs)
        parts = self._exchange(f"gather to member {self._root} of {_in_words(inputs)}", [_read(inputs[0])])
        if self._wire.rank == self._root:
            self._deliver("gather", [part for (part,) in parts], outputs[0])

    def gather_into_tensor_(self, whole: Tensor, part: Tensor, *_: Any) -> None:
        self.gather_([list(on_host(whole.data).view(-1).tensor_split(self._wire.size))], [part])

    def scatter_(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any) -> None:
        _require_dense(outputs)
        sent = list(map(_read, inputs[0])) if self._wire.rank == self._root else []
        by_rank = self._exchange(f"scatter from member {self._root} of {_in_words(outputs)}", sent)
        _write(outputs[0], by_rank[self._root][self._wire.rank])

    def alltoall_(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
        _require_contiguous([*outputs, *inputs])
        by_rank = self._exchange("all_to_all", list(map(_read, inputs)))
        self._deliver("all_to_all", [parts[self._wire.rank] for parts in by_rank], outputs)

    def alltoall_base_(
        self, output: Tensor, whole: Tensor, group: Any, output_sizes: list[int], input_sizes: list[int], *_: Any
    ) -> None:
        def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(on_host(tensor.data).split(sizes or [len(tensor) // self._wire.size] * self._wire.size))

        _require_contiguous([output, whole])
        self.alltoall_(split(output, output_sizes), split(whole, input_sizes))

    def _deliver(self, name: str, parts: list[Tensor], outputs: list[Tensor]) -> None:
        for sender, (part, output) in enumerate(zip(parts, outputs, strict=True)):
            self._check_received(name, sender, part, output)
            _write(output, part)

    def _check_received(self, name: str, sender: int, part: Tensor, output: Tensor) -> None:
        if (part.dtype, part.numel()) != (output.dtype, output.numel()):
            sent, expected = f"{name} sends {_in_words([part])}", f"expects {_in_words([output])}"
            if sender == self._wire.rank:
                raise self._mismatch({sender: f"{sent} and {expected}"})
            raise self._mismatch({sender: sent, self._wire.rank: f"it {expected}"})

    def barrier(self, *_: Any) -> None:
        self._exchange("barrier", [])

    def send(self, tensors: list[Tensor], group: Any, peer: int, *_: Any) -> dist.Work:
        _require_dense(tensors)
        return Pending(self._wire.send(Message("send", [_memory(tensors[0])]), peer))

    def recv_(self, tensors: list[Tensor], group: Any, peer: int, *_: Any) -> dist.Work:
        _require_dense(tensors)
        wait = self._wire.receive(peer)

        def complete() -> None:
            (part,) = wait().tensors
            self._check_received("a transfer", peer, part, tensors[0])
            _memory(tensors[0]).copy_(part)

        return Pending(complete)

    def recv_any_source_(self, *_: Any) -> None:
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")

    def allgather_coalesced_(self, *_: Any) -> None:
        raise RuntimeError("ProcessGroupNCCL does not support allgather_coalesced")


def run(request: OperatorCall, wire: Wire) -> dist.Work:
    """Carry out one c10d call as NCCL would, or raise what NCCL would raise."""
    for tensor in (leaf for leaf in torch_private.tree_leaves(request.args) if isinstance(leaf, Tensor)):
        if tensor.is_cpu:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.dtype == torch.int16:
            raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    operation = getattr(_Collective(request, wire), request.name.lstrip("_"), None)
    if operation is None:
        raise NotSimulated(f"the collective {request.name} is not simulated")
    return operation(*request.args) or finished(request)
