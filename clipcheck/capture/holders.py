"""The tensors of a rank that hold parameters: those of the model, flattened ones, and master weights."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.capture import positions
from clipcheck.capture.tensors import dtype_name
from clipcheck.core.pieces import Piece
from clipcheck.torch_private import local, unwrapped


@dataclass(eq=False)
class Holder:
    """A tensor, and the pieces of parameters that lie in it."""

    tensor: Tensor
    pieces: dict[Piece, int | None] = field(default_factory=dict)
    """Each with its offset in the flattened tensor, or with None if it is all of the tensor."""
    is_master: bool = False
    """Whether it stands in for parameters of the model in an optimizer."""
    stored: Tensor | None = None
    """Where its weights lie, if not in the tensor itself."""
    find_gradient: Callable[[], Tensor | None] | None = None
    """Returns its gradient, if an optimizer keeps that apart from the tensor."""
    mirrors: list[Tensor] = field(default_factory=list)
    """Copies of its weights that an optimizer updates in its place."""

    @property
    def piece(self) -> Piece:
        """The first piece. Only a flat tensor has more."""
        return next(iter(self.pieces))

    @property
    def names(self) -> list[str]:
        """The names of the parameters."""
        return [piece.name for piece in self.pieces]

    @property
    def gradient(self) -> Tensor | None:
        """Its gradient, in the place where an engine keeps that if `grad` is empty."""
        if self.find_gradient is not None:
            return self.find_gradient()
        places = ("grad", "decoupled_grad", "main_grad", "_hp_grad", "_main_grad_fp32")
        return next((grad for place in places if (grad := getattr(self.tensor, place, None)) is not None), None)

    def weights(self) -> Iterator[tuple[Piece, Tensor]]:
        """Yield each piece with a view of its weights."""
        return self.split(self.tensor if self.stored is None else self.stored)

    def split(self, tensor: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Yield each piece with its values in a tensor that lies as this one does, such as its gradient."""
        values = unwrapped(local(tensor)).detach()
        if values.is_sparse:
            values = values.to_dense()
        for piece, offset in self.pieces.items():
            piece = dataclasses.replace(piece, dtype=dtype_name(tensor))
            if isinstance(tensor, DTensor):
                yield positions.of_dtensor(piece, tensor), values
            elif offset is not None:
                yield piece, values.view(-1)[offset : offset + piece.size]
            elif values.numel() == piece.size:
                yield piece, values
            elif values.numel():  # FSDP1 shows the whole tensor while it is not sharded
                yield positions.unplaced(piece, values.shape), values

    def note_loaded(self, values: Tensor) -> None:
        """Call this once some values that `weights` yielded have been overwritten."""
        for mirror in self.mirrors:
            mirror.data.copy_(self.tensor.data)


@dataclass(eq=False)
class TableHolder(Holder):
    """This rank's shards of an embedding table, which a fused kernel updates during the backward pass."""

    shards: list[Tensor] = field(default_factory=list)
    dim: int = 0
    """The one along which they lie side by side."""

    def weights(self) -> Iterator[tuple[Piece, Tensor]]:
        """Yield the piece with its weights, which are a copy if it has several shards."""
        yield self.piece, self.shards[0] if len(self.shards) == 1 else torch.cat(self.shards, self.dim)

    def note_loaded(self, values: Tensor) -> None:
        """Write such a copy back."""
        parts = values.split([shard.size(self.dim) for shard in self.shards], self.dim)
        for shard, part in zip(self.shards, parts, strict=True):
            shard.data.copy_(part)
