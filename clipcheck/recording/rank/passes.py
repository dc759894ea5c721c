"""Watches a step's forward and backward passes, for what decides whether two runs can be compared, and how closely."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clipcheck import torch_private
from clipcheck.capture import precision
from clipcheck.capture.frameworks import torchrec
from clipcheck.capture.summarising import mix
from clipcheck.capture.tensors import dtype_name
from clipcheck.core.floats import FORMATS, NAMES
from clipcheck.core.recording_format import Passes
from clipcheck.recording.rank.losses import digest_of

_KINKS = ("Relu", "LeakyRelu", "Threshold", "Hardtanh", "MaxPool", "AdaptiveMaxPool", "Clamp", "Abs", "L1Loss")
_ROUTING = ("Topk", "MaxBackward0", "Sort")
"""The gradients of these operations jump, so that one rounding in the forward pass can change a term altogether."""
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_FLOAT8 = re.compile("float8|fp8|mxlinear|mx_mm", re.IGNORECASE)
"""Layers and autograd functions that take their products in 8 bits have such names."""
_FEWEST_IDS = 4
_INPUT_NAMES = ("input_ids", "tokens", "input", "inputs", "x", "pixel_values")


def _random_state() -> bytes:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return b"".join(state.numpy().tobytes() for state in states)


def _hash(row: np.ndarray) -> int:
    return digest_of(row.tobytes())


def _note_trimmed(passes: Passes, ids: np.ndarray) -> None:
    """Note the hash of a row, of the row without the run of its last id, and without the run of its first."""
    changes = np.flatnonzero(np.diff(ids)) + 1
    hashes = [_hash(ids)]
    for row in (ids[: changes[-1]], ids[changes[0] :]) if changes.size else (ids, ids):
        # What is left of a short row could be that of another sample, unless a whole run has gone.
        is_telling = len(row) >= _FEWEST_IDS or len(ids) - len(row) > 1
        hashes.append(_hash(row if is_telling else ids))
        if not is_telling:
            passes.short_rows.append((hashes[0], _hash(row)))
    passes.trimmed_rows.append((hashes[0], hashes[1], hashes[2]))


def _may_stall(layer: nn.LayerNorm, given: Tensor) -> bool:
    """torch's CPU kernel adds each row's gradient in the input's dtype. Past 2^digits rows, a term changes nothing."""
    dtype = dtype_name(given)
    if given.device.type != "cpu" or dtype not in ("bf16", "fp16"):
        return False
    return torch_private.local(given).numel() > 2 ** FORMATS[dtype].digits * math.prod(layer.normalized_shape)


class PassWatcher:
    """Fills in the `Passes` of one step."""

    def __init__(self) -> None:
        self.passes = Passes()
        self.is_opaque = False
        """Whether part of the graph is compiled, and so hides its dtypes."""
        self.stalling_layers: set[int] = set()
        """The ids of the norm layers whose backward pass adds too many rows in 16 bits."""
        self._random_state = b""
        self._has_input = False
        self._rows_taken = 0

    def note_dtypes(self, dtypes: Iterable[str]) -> None:
        """Note that the job computes in these dtypes, given by clipcheck's names or by torch's."""
        names = {NAMES.get(name.removeprefix("torch."), name) for name in dtypes}
        self.passes.dtypes = sorted({*self.passes.dtypes, *(names & {*NAMES.values(), "tf32"})})

    def enter_model(self) -> None:
        """Call this before an outermost module runs."""
        self._random_state, self._has_input = _random_state(), False
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        self.note_dtypes(str(torch.get_autocast_dtype(device)) for device in devices)

    def enter_module(self, module: nn.Module, args: Sequence[Any]) -> None:
        """Note the ids that go into an embedding, and statistics that are taken over this rank's batch."""
        self.passes.has_batch_norm |= module.training and isinstance(module, _BATCH_NORMS)
        self.passes.has_float8 |= bool(_FLOAT8.search(type(module).__name__))
        given = args[0] if args else None
        if not self._has_input and (ids := torchrec.jagged_ids(given)) is not None:
            self._note_input(ids, None)
        if isinstance(module, nn.LayerNorm) and isinstance(given, Tensor) and _may_stall(module, given):
            self.stalling_layers.add(id(module))
        if isinstance(given, Tensor) and not given.is_floating_point() and _has_weight(module):
            self._note_input(given, getattr(module, "padding_idx", None))

    def leave_model(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Call this after an outermost module has run. If no embedding got ids, its own input is the data."""
        self.passes.is_random |= _random_state() != self._random_state
        given = next(iter([*args, *(kwargs[name] for name in _INPUT_NAMES if name in kwargs)]), None)
        has_parameters = next(nn.Module.parameters(model), None) is not None
        if not self._has_input and has_parameters and isinstance(given, Tensor) and not given.requires_grad:
            self._note_input(given, None)

    def _note_input(self, given: Tensor, padding: int | None) -> None:
        """Floats are rounded to bf16 first, since mixed precision may or may not have done so already."""
        values = torch_private.local(given).detach()
        if type(values) is not Tensor or values.is_meta or values.layout != torch.strided or not values.numel():
            return
        if values.is_floating_point():
            rows = (row.to("cpu", torch.bfloat16).flatten().view(torch.int16) for row in torch.atleast_1d(values))
        else:
            ids = torch.atleast_2d(values).to("cpu", torch.int64).flatten(0, -2)
            if ids.shape[1] > 1 and bool((ids - ids[0, 0] == torch.arange(ids.shape[1], device="cpu")).all()):
                return  # these are positions
            rows = (row for row in ids)
        self._has_input, bag = True, 0
        for row in (tensor.numpy().astype(np.int64) for tensor in rows):
            kept = row[(row != 0) & (row != (padding or 0))]
            if kept.size:
                self.passes.rows.append(_hash(kept))
                if not values.is_floating_point():
                    _note_trimmed(self.passes, kept)
                bag += int(mix(kept.view(np.uint64)).sum())
        self.passes.bags.append(bag % 2**48)

    def before_backward(self, nodes: Iterable[Any]) -> None:
        """Read the dtypes and the kinds of operation off the autograd graph."""
        self.passes.backwards += 1
        self.passes.rows_by_backward.append((len(self.passes.rows), len(self.passes.bags)))
        dtypes: set[str] = set()
        names = set()
        for node in nodes:
            names.add(name := node.name())
            results = torch_private.forward_results(node)
            dtypes.update(str(result.dtype) for result in results)
            is_on_gpu = bool(results) and precision.is_real_gpu(results[0].device)
            if is_on_gpu and torch_private.uses_tf32(name.startswith("Conv")):
                dtypes.add("tf32")
        if "torch.float32" in dtypes:
            dtypes.add(precision.matmul_dtype(torch.device("cpu")))
        self.note_dtypes(dtypes)
        self.passes.has_routing |= any(name.startswith(_ROUTING) for name in names)
        self.passes.has_kinks |= any(name.startswith(_KINKS + _ROUTING) for name in names)
        self.passes.has_float8 |= any(map(_FLOAT8.search, names)) or any("float8" in dtype for dtype in dtypes)
        self.is_opaque |= any(name.startswith("CompiledFunction") for name in names)

    def note_replay(self, count: int, earlier: Passes) -> None:
        """Note some backward passes that a CUDA graph makes, with what an earlier step showed of their kind."""
        self.passes.replays += count
        self.note_dtypes(earlier.dtypes)
        for kind in ("has_kinks", "has_routing", "has_batch_norm", "has_float8", "is_random"):
            setattr(self.passes, kind, getattr(self.passes, kind) or getattr(earlier, kind))

    def take_inputs(self) -> int:
        """Return a hash of what has entered the model since the last call, or 0 if nothing was seen to."""
        rows, self._rows_taken = self.passes.rows[self._rows_taken :], len(self.passes.rows)
        return _hash(np.array(rows, np.int64)) if rows else 0


def _has_weight(module: nn.Module) -> bool:
    """FSDP1 turns an embedding's weight into a plain attribute."""
    return isinstance(module, nn.Embedding) or "weight" in dict(nn.Module.named_parameters(module, recurse=False))
