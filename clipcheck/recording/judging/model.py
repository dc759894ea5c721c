"""The whole model of a recorded job: its parameters, and to which of them each piece of each rank belongs."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clipcheck.core.axes import JobAxes
from clipcheck.core.geometry import Place
from clipcheck.core.param_layout import Placement
from clipcheck.core.pieces import Piece
from clipcheck.core.text import name_ranks
from clipcheck.recording.judging.copies import Copies, find_copies, region_of
from clipcheck.recording.judging.matching import match
from clipcheck.recording.reading import Recording


@dataclass(eq=False)
class Param:
    """One parameter of the whole model."""

    name: str
    parts: list[Copies]
    """There are several if ranks hold different tensors under its name, and do not say where those lie."""
    counterpart: int | None = None
    """Its number in the reference's model."""
    is_shard: bool = False
    """Whether the reference shows that its tensors are not all of it."""
    piece: Piece = field(init=False)
    """A piece of its gradient, if it has one, and otherwise of its weights."""

    def __post_init__(self) -> None:
        self.piece = self.parts[0].first.piece

    @property
    def is_placed(self) -> bool:
        """Whether the position of every element is known."""
        return len(self.parts) == 1 and not self.is_shard

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole, if it is placed."""
        return self.parts[0].first.piece.shape

    @property
    def size(self) -> int:
        """The number of its elements."""
        return sum(math.prod(part.first.piece.shape) for part in self.parts)

    @property
    def is_doubtful(self) -> bool:
        """Whether its parts may really be copies."""
        return len(self.parts) > 1 and not self.is_shard and any(part.is_doubtful for part in self.parts)

    @property
    def placement(self) -> Placement:
        """How its gradient lies."""
        return Placement(self.piece.axes, tuple(Place(*each) for each in self.piece.places), not self.piece.is_dtensor)


class Model:
    """Ranks that hold the same elements of a parameter have the same slot for their pieces."""

    def __init__(self, recording: Recording, reference: "Model | None" = None) -> None:
        self.recording, self.ranks = recording, recording.ranks
        self.axes = JobAxes([rank.axes for rank in self.ranks])
        self.copies = _without_untrained_models(find_copies(self.ranks, self.axes.stages))
        self.params = _by_name(self.copies) if reference is None else _by_counterpart(self.copies, reference)
        self._number_slots()

    def _number_slots(self) -> None:
        owners: list[dict[str, tuple[int, int]]] = [{} for _ in self.ranks]
        for number, param in enumerate(self.params):
            for index, part in enumerate(param.parts):
                for tensor in part.tensors:
                    for holder in tensor.ranks:
                        owners[holder][tensor.piece.name] = number, index
        numbers: dict[tuple, int] = {}
        sizes: list[int] = []
        self.slots: list[np.ndarray] = []
        self.teams: list[np.ndarray] = []
        for rank, own in zip(self.ranks, owners, strict=True):
            slots = []
            for piece in rank.pieces:
                if piece.name not in own or not piece.size:
                    slots.append(-1)
                    continue
                slots.append(numbers.setdefault((own[piece.name], region_of(piece)), len(numbers)))
                if len(numbers) > len(sizes):
                    sizes.append(piece.size)
                    if (param := self.params[own[piece.name][0]]).piece.team is None:
                        param.piece = piece
                elif piece.team is not None:
                    self.params[own[piece.name][0]].piece = piece
            self.slots.append(np.array(slots, int))
            self.teams.append(np.array([-1 if piece.team is None else piece.team for piece in rank.pieces], int))
        self.slot_params = np.array([number for (number, _), _ in numbers], int)
        self.slot_sizes = np.array(sizes, int)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of elements of each parameter."""
        return np.array([param.size for param in self.params], float)

    def names(self, chosen: np.ndarray) -> list[str]:
        """Return the names of some parameters, which are given by their numbers or by a mask."""
        return [self.params[number].name for number in np.arange(len(self.params))[chosen]]


def _without_untrained_models(found: list[Copies]) -> list[Copies]:
    """Until it has seen an optimizer, the recorder takes in a teacher or an average of the weights too."""
    trained = {each.first.piece.order[0] for each in found if any(tensor.is_trained for tensor in each.tensors)}
    return [each for each in found if each.first.piece.order[0] in trained or not trained]


def _by_name(found: Sequence[Copies]) -> list[Param]:
    parts: dict[tuple[str, int], list[Copies]] = {}
    for each in found:
        parts.setdefault((each.first.piece.name, each.first.stage), []).append(each)
    stages = Counter(name for name, _ in parts)
    return [Param(f"{name} (stage {at})" if stages[name] > 1 else name, own) for (name, at), own in parts.items()]


def _by_counterpart(found: Sequence[Copies], reference: Model) -> list[Param]:
    """Return the parameters under the reference's names and in its order, and then those that it lacks."""
    numbers = {part: number for number, param in enumerate(reference.params) for part in param.parts}
    matches = match(found, reference.copies)
    matched: dict[int, list[Copies]] = {}
    for each in found:
        if each in matches:
            matched.setdefault(numbers[matches[each]], []).append(each)
    wholes = {
        number
        for number, parts in matched.items()
        if reference.params[number].is_placed
        and all(part.first.piece.shape == reference.params[number].shape for part in parts)
    }
    differ = any(len({part.first.weight_bits for part in matched[number]}) > 1 for number in wholes)
    if differ and len(matched) < len(reference.params):
        return _by_name(found)  # ranks use one name for different tensors, and no weights show which is which
    params = []
    for number, parts in sorted(matched.items()):
        theirs = reference.params[number]
        if number in wholes:
            parts = [Copies([tensor for part in parts for tensor in part.tensors])]
        params.append(Param(theirs.name, parts, number, is_shard=theirs.is_placed and number not in wholes))
    others = _by_name([each for each in found if each not in matches])
    taken = {param.name for param in params}
    for param in others:
        if param.name in taken:
            param.name += f" ({name_ranks(param.parts[0].first.ranks)})"
    return params + others
