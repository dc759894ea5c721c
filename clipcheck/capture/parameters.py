"""Names and places every tensor on this rank that holds parameters."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from clipcheck.capture import frameworks, positions
from clipcheck.capture.chunks import chunks
from clipcheck.capture.frameworks import deepspeed, fsdp1, megatron, olmo_core, torchrec
from clipcheck.capture.heap import Heap, is_a
from clipcheck.capture.holders import Holder, TableHolder
from clipcheck.capture.names import unwrapped_name
from clipcheck.capture.tensors import dtype_name
from clipcheck.core.declarations import Declarations
from clipcheck.core.pieces import Piece
from clipcheck.torch_private import local

_COMPARED = 1024
"""A master weight is recognised by this many of its first elements."""


def optimizers_in(heap: Heap) -> list[Any]:
    """Return the job's optimizers, without those that only update another's copies."""
    known = [*heap.instances(Optimizer), *heap.named(olmo_core.OPTIMIZER)]
    return [optimizer for optimizer in known if not megatron.is_inner_optimizer(heap, optimizer)]


def groups_of(optimizer: Any) -> Iterable[dict[str, Any]]:
    """Return an optimizer's groups, as torch's optimizers have them."""
    if is_a(optimizer, olmo_core.OPTIMIZER):
        return olmo_core.groups_of(optimizer)
    return getattr(optimizer, "param_groups", ())


def tensors_of(optimizer: Any) -> list[Tensor]:
    """Return the tensors that an optimizer updates."""
    return [tensor for group in groups_of(optimizer) for tensor in group["params"]]


def _named(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Wrappers may override this method to hide what they have done."""
    return list(nn.Module.named_parameters(model, remove_duplicate=False))


class Parameters:
    """The holders of the models that are being trained. It refers to their tensors, so it is kept for one step only."""

    def __init__(self, heap: Heap, declarations: Declarations) -> None:
        optimized = {id(tensor): tensor for optimizer in optimizers_in(heap) for tensor in tensors_of(optimizer)}
        models = _models(heap)
        self.modules = [module for model in models for module in nn.Module.modules(model)]
        self._flattened = fsdp1.find_flattened(self.modules)
        meshes = [tensor.device_mesh for tensor in optimized.values() if isinstance(tensor, DTensor)]
        for first, *_ in self._flattened.values():
            meshes += first.meshes
        meshes += [mesh for mesh in heap.instances(DeviceMesh) if getattr(mesh, "mesh_dim_names", None)]
        axes = positions.mesh_axes(meshes)
        axes |= {axis: own for axis, own in frameworks.engine_axes(heap, self.modules).items() if axis not in axes}
        self.declared = positions.Declared(declarations, axes, dist.get_world_size() if dist.is_initialized() else 1)

        self._heap = heap
        self._holders: dict[int, Holder] = {}
        self._given_names: list[tuple[Tensor, str]] = []
        self._places = itertools.count()
        for number, model in enumerate(models):
            self._add_model(number, model)
        for tensor, piece, offset in frameworks.masters(heap, list(self._holders.values())):
            self._holders.setdefault(id(tensor), Holder(tensor, is_master=True)).pieces[piece] = offset
        for tensor, find_gradient in olmo_core.master_gradients(heap):
            self._holders[id(tensor)].find_gradient = find_gradient
        self._add_others(optimized)
        for tensor, mirror in megatron.offloaded_copies(heap):
            self._holders[id(tensor)].mirrors.append(mirror)
        self._keep_trained(optimized)
        # ZeRO 3 leaves its optimizer empty between steps.
        self.has_optimizer = bool(optimized) or any(holder.is_master for holder in self)
        self.trained_models = [model for model in models if self.of(dict(_named(model)).values())]

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._holders.values())

    def keep_names(self) -> None:
        """Have each parameter keep its name in later steps, whichever modules then hold it."""
        for tensor, name in self._given_names:
            self._heap.keep_name(tensor, name)

    def knows(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether every tensor that holds floats on this rank has a holder."""
        return all(id(tensor) in self._holders for tensor in tensors if positions.is_on_this_rank(tensor))

    def of(self, tensors: Iterable[Tensor]) -> list[Holder]:
        """Return the holders of those tensors that have one."""
        return [self._holders[key] for key in dict.fromkeys(map(id, tensors)) if key in self._holders]

    def tables(self) -> list[Holder]:
        """Return the holders that are updated during the backward pass, and so have no gradient."""
        return [holder for holder in self if isinstance(holder, TableHolder)]

    def with_gradients(self) -> list[Holder]:
        """Return the holders that have a gradient. Where a master weight has one, the model's own is left out."""
        holders = [holder for holder in self if holder.gradient is not None]
        mastered = _mastered(holders)
        return [holder for holder in holders if holder.is_master or holder.piece.order not in mastered]

    def _piece(self, name: str, shape: Sequence[int], tensor: Tensor, model: int) -> Piece:
        piece = positions.plain_piece(self.declared.name(unwrapped_name(name)), shape, dtype_name(tensor))
        return dataclasses.replace(piece, order=(model, next(self._places)))

    def _add_model(self, number: int, model: nn.Module) -> None:
        prefixes = megatron.megatron_prefixes(model) | deepspeed.expert_prefixes(model)
        mine, tables = set(), torchrec.fused_tables(model)
        for name, tensor in _named(model):
            if name in tables:
                whole = self._piece(name, tables[name].size(), tensor, number)
                if (table := torchrec.table_holder(whole, tensor, tables[name])) is not None:
                    self._holders[id(tensor)] = table
                continue
            name = next((new + name[len(old) :] for old, new in prefixes.items() if name.startswith(old)), name)
            if id(tensor) in mine:
                holder = self._holders[id(tensor)]
                (first, offset), *others = holder.pieces.items()
                aliases = (*first.aliases, self.declared.name(unwrapped_name(name)))
                holder.pieces = {dataclasses.replace(first, aliases=aliases): offset, **dict(others)}
            elif id(tensor) not in self._holders and positions.is_on_this_rank(tensor):
                name = self._heap.name_of(tensor) or name
                self._given_names.append((tensor, name))
                self._holders[id(tensor)] = self._holder(name, tensor, number)
                mine.add(id(tensor))

    def _holder(self, name: str, tensor: Tensor, model: int) -> Holder:
        if id(tensor) in self._flattened:
            holder = Holder(tensor)
            for flattened in self._flattened[id(tensor)]:
                whole = self._piece(flattened.name_within(name), flattened.shape, tensor, model)
                holder.pieces[flattened.place(whole)] = flattened.offset
            return holder
        if hasattr(tensor, "ds_tensor"):
            return deepspeed.zero3_holder(self._piece(name, vars(tensor)["ds_shape"], tensor, model), tensor)
        piece = self._piece(name, tensor.shape, tensor, model)
        if not isinstance(tensor, DTensor):
            declared = self.declared.place(piece)
            piece = megatron.megatron_piece(piece, tensor) if declared is piece else declared
        return Holder(tensor, {piece: None})

    def _add_others(self, optimized: dict[int, Tensor]) -> None:
        """An optimizer's tensor that is in no model is a master weight if it has the values of parameters that are."""
        mastered, free = _mastered(self), []
        for holder in self:
            is_stepped = id(holder.tensor) in optimized or holder.is_master or holder.piece.order in mastered
            if holder.tensor.requires_grad and len(holder.pieces) == 1 and not is_stepped:
                free.append(holder)
        for number, tensor in enumerate(optimized.values()):
            if id(tensor) not in self._holders and positions.is_on_this_rank(tensor):
                copied = _copied_from(tensor, free)
                unnamed = self._piece(f"parameter {number}", tensor.shape, tensor, -1)
                self._holders[id(tensor)] = Holder(tensor, copied or {unnamed: None}, is_master=bool(copied))

    def _keep_trained(self, optimized: dict[int, Tensor]) -> None:
        """Drop the models that no optimizer trains, number the rest in the optimizers' order, and make names unique."""
        used = [*self.of(optimized.values()), *(holder for holder in self if holder.is_master)]
        models = list(dict.fromkeys(piece.order[0] for holder in used or self for piece in holder.pieces))
        self._holders = {key: holder for key, holder in self._holders.items() if holder.piece.order[0] in models}
        owners: dict[str, set[int]] = {}
        for holder in self:
            for piece in holder.pieces:
                owners.setdefault(piece.name, set()).add(models.index(piece.order[0]))
        for holder in self:
            pieces, holder.pieces = holder.pieces, {}
            for piece, offset in pieces.items():
                model = models.index(piece.order[0])
                name = piece.name if model == min(owners[piece.name]) else f"{piece.name} (model {model + 1})"
                holder.pieces[dataclasses.replace(piece, name=name, order=(model, piece.order[1]))] = offset


def _mastered(holders: Iterable[Holder]) -> set[tuple[int, int]]:
    """Return the `order` of each parameter that has a master weight among the holders."""
    return {piece.order for holder in holders if holder.is_master for piece in holder.pieces}


def _models(heap: Heap) -> list[nn.Module]:
    """Return the outermost modules. The largest come first, since a parameter is named by the first that has it."""
    known = heap.instances(nn.Module)
    inner = {id(module) for model in known for module in nn.Module.modules(model) if module is not model}
    sizes = {id(model): len(_named(model)) for model in known if id(model) not in inner}
    models = [model for model in known if sizes.get(id(model))]
    return sorted(models, key=lambda model: (-sizes[id(model)], len(unwrapped_name(_named(model)[0][0]))))


def _copied_from(master: Tensor, free: list[Holder]) -> dict[Piece, int | None]:
    """Return the pieces whose copies make up a master weight, with their offsets, and take them out of `free`."""
    values = local(master).detach()
    for holder in free:
        if holder.tensor.shape == master.shape and _start_alike(values, local(holder.tensor)):
            free.remove(holder)
            return {holder.piece: None}
    offsets, end = {}, 0
    for holder in free if values.ndim == 1 else ():
        weight = local(holder.tensor)
        if end + weight.numel() <= len(values) and _start_alike(values[end : end + weight.numel()], weight):
            offsets[holder] = end
            end += weight.numel()
    if end != values.numel():
        return {}
    free[:] = [holder for holder in free if holder not in offsets]
    return {holder.piece: offset for holder, offset in offsets.items()}


def _start_alike(master: Tensor, weight: Tensor) -> bool:
    if master.numel() != weight.numel() or not weight.numel():
        return master.numel() == weight.numel()
    one, other = (side[chunks(side.shape, side.device)[0].key].reshape(-1) for side in (master, weight.detach()))
    count = min(len(one), len(other), _COMPARED)
    return torch.equal(one[:count].to(other.device, other.dtype), other[:count])
