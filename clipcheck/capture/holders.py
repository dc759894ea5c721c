"""The tensors of a rank that hold parameters: those of the model, flattened ones, and master weights."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.capture import positions
from clipcheck.capture.tensors import dtype_name, term_weight
from clipcheck.core.pieces import Piece
from clipcheck.torch_private import local


class Slot(NamedTuple):
    """One parameter's elements in a tensor."""

    piece: Piece
    offset: int | None = None
    """Where they start in the flattened tensor, or None if they are all of it."""


class Held(NamedTuple):
    """The local values of one piece."""

    piece: Piece
    values: Tensor
    weight: float = 1.0
    """The weight of a Partial term in its sum."""


@dataclass(eq=False)
class Holder:
    """A tensor, and the parameters that lie in it."""

    tensor: Tensor
    slots: list[Slot] = field(default_factory=list)
    is_master: bool = False
    """Whether it stands in for parameters of the model in an optimizer."""
    stored: Tensor | None = None
    """Where its weights lie, if not in the tensor itself."""

    @property
    def names(self) -> list[str]:
        """The names of the parameters."""
        return [slot.piece.name for slot in self.slots]

    @property
    def gradient(self) -> Tensor | None:
        """Its gradient, in the place where an engine keeps that if `grad` is empty."""
        places = ("grad", "decoupled_grad", "main_grad", "_hp_grad")
        return next((found for place in places if (found := getattr(self.tensor, place, None)) is not None), None)

    def weights(self) -> Iterator[Held]:
        """Yield the weights of each piece, as views."""
        return self.split(self.tensor if self.stored is None else self.stored)

    def split(self, tensor: Tensor) -> Iterator[Held]:
        """Yield each piece of a tensor that lies as this one does, such as its gradient."""
        values = local(tensor).detach()
        if values.is_sparse:
            values = values.to_dense()
        for piece, offset in self.slots:
            piece = dataclasses.replace(piece, dtype=dtype_name(tensor))
            if isinstance(tensor, DTensor):
                yield Held(positions.of_dtensor(piece, tensor), values, term_weight(tensor))
            elif offset is not None:
                yield Held(piece, values.view(-1)[offset : offset + piece.size])
            elif values.numel() == piece.size:
                yield Held(piece, values)
            elif values.numel():  # FSDP1 shows the whole tensor while it is not sharded
                whole = positions.plain_piece(piece.name, values.shape, piece.dtype)
                yield Held(dataclasses.replace(whole, order=piece.order), values)
