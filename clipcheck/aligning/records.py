"""What `parity` and the ranks of a trial tell each other, through a private folder that does not outlive it."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipcheck.core.pieces import Piece

INSTRUCTIONS_FILE = "instructions.pickle"
LOG_SUFFIX = ".log"
"""A log is named after its host and process, as the recorded files of that process are."""
MODEL = "model"
"""The source of the tensors that enter the model or its loss. The other sources are DataLoaders."""
CALL = "call"
"""The place of a model's arguments. Other places are the names of functions, such as that of a loss."""
DROPOUT_NOTE = "Its dropout was turned off."


class Array(NamedTuple):
    """An array in a file that is named after its contents, so that equal arrays are equal here too."""

    file: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        """Return the values. They are read only as they are used."""
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)
        return np.asarray(np.memmap(self.file, self.dtype, "r")).reshape(self.shape)

    @property
    def digest(self) -> str:
        """A hash of the values."""
        return Path(self.file).name


def digest_of(parts: Iterable[np.ndarray]) -> str:
    """Return a hash of an array that comes in consecutive parts."""
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part.tobytes())
    return digest.hexdigest()


def store(folder: Path, shape: Iterable[int], dtype: str, parts: Callable[[], Iterable[np.ndarray]]) -> Array:
    """Write an array, unless another rank or step has written the same. `parts` yields it piece by piece."""
    path = folder / digest_of(parts())
    try:
        with path.open("xb") as file:
            file.writelines(part.tobytes() for part in parts())
    except FileExistsError:
        pass
    return Array(str(path), tuple(shape), dtype)


def store_array(folder: Path, values: np.ndarray) -> Array:
    """Write an array that is at hand."""
    return store(folder, values.shape, values.dtype.str, lambda: [values])


class KeptPiece(NamedTuple):
    """The values of one rank's piece of a weight."""

    piece: Piece
    values: Array
    is_master: bool


@dataclass(frozen=True)
class KeptWeights:
    """One rank's weights, as a step's optimizers found them."""

    step: int
    pieces: list[KeptPiece]


@dataclass(frozen=True)
class KeptBuffers:
    """One rank's buffers before a step, of those that a checkpoint would hold."""

    step: int
    buffers: dict[str, Array]


@dataclass(frozen=True)
class OtherState:
    """Digests of what the first step reads and no optimizer trains: buffers, and the weights of other models."""

    digests: dict[tuple[str, tuple[int, ...]], str]
    """By name and shape."""


@dataclass(frozen=True)
class SeenBatch:
    """Data that a DataLoader yielded, or that entered the model or its loss."""

    source: str
    index: int
    """How many batches this rank has had from the source before."""
    step: int
    """The step that was under way or next. A DataLoader may be read ahead, for a later one."""
    leaves: dict[str, Any] | None
    """Arrays, lists and numbers, by their paths in the batch. None if they were not kept."""
    place: str = ""
    owner: int = 0
    """Which pass over the DataLoader it came from, or which module it entered."""
    backwards: int = 0
    """How many backward passes came before it."""
    is_end: bool = False
    """Whether the DataLoader had no more."""


@dataclass(frozen=True)
class Trained:
    """A backward pass has gone through the output of a model's call. None does after a dry run."""

    index: int
    """That of the call's batch."""


@dataclass(frozen=True)
class LoadedLate:
    """The first step had already computed something from the weights when they were replaced."""


@dataclass(frozen=True)
class Trouble:
    """Why a rank has stopped following its instructions."""

    error: str


Event = KeptWeights | KeptBuffers | OtherState | SeenBatch | Trained | LoadedLate | Trouble
Feed = dict[tuple[int, str, int], dict[str, Any]]
"""The leaves that replace those of a batch, by its rank, source and index."""
Weights = dict[int, dict[tuple[int, str], list[KeptPiece]]]
"""By step, and then by the rank and name of a parameter: the pieces that make it up. Later ones take precedence."""


@dataclass(frozen=True)
class Instructions:
    """What the ranks of one run do, beside keeping their writes away from the user's files."""

    turns_dropout_off: bool = False
    probes: bool = False
    """Whether a further step follows, whose gradients are scaled so that any clip must act."""
    has_optimizer: bool = True
    """If so, the first step is the first that begins once the optimizer exists."""
    store: str = ""
    """The folder in which to keep weights and batches. Without one, nothing is kept."""
    keeps_later_weights: bool = False
    room_for_steps: int = 0
    """Before it keeps anything, a rank checks that the disk has room for the weights of this many more steps."""
    weights: Weights = field(default_factory=dict)
    buffers: dict[int, dict[str, Array]] = field(default_factory=dict)
    feed: Feed = field(default_factory=dict)
    loss_factors: dict[int, float] = field(default_factory=dict)
    factor_ranks: tuple[int, ...] = ()
    """The ranks whose loss gets those factors, unless all do."""
    loss_scales: dict[int, float] = field(default_factory=dict)
    """By step, the scale that a GradScaler is given."""
    clears_gradients: bool = False
    """Whether each step starts from no gradients, even if the script forgets that."""


class _LogPickler(pickle.Pickler):
    """A job may name its mesh axes with an enum of its own, which `parity` could not import."""

    def reducer_override(self, value: Any) -> Any:
        return (str, (str.__str__(value),)) if isinstance(value, str) else NotImplemented


def append_to_log(path: Path, event: Event) -> None:
    """Add an event to a log."""
    with path.open("ab") as file:
        _LogPickler(file).dump(event)


def read_log(path: Path) -> Iterator[Event]:
    """Yield the events in a log. A process that was stopped may have left the last unfinished."""
    with path.open("rb") as file:
        while True:
            try:
                yield pickle.load(file)
            except (EOFError, pickle.UnpicklingError):
                return
