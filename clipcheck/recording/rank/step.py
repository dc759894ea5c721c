"""Records one watched step on one rank: its gradients before the clip, each call of a clip, and each update."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from clipcheck import torch_private
from clipcheck.capture import frameworks, precision
from clipcheck.capture.clips import ClipRequest
from clipcheck.capture.holders import Holder
from clipcheck.capture.leaves import Address
from clipcheck.capture.parameters import Parameters, groups_of, tensors_of
from clipcheck.capture.returned import as_number, read_local_norm
from clipcheck.core.recording_format import (
    CROSS_ENTROPY,
    NORMS,
    ClipCall,
    Group,
    LateClip,
    Line,
    LoggedNorm,
    Passes,
    Update,
)
from clipcheck.core.scripts import Call
from clipcheck.recording.rank import optimizers, snapshots
from clipcheck.recording.rank.bare_updates import BareOptimizer
from clipcheck.recording.rank.by_hand import LateScaling, NormWatcher, before_norm_of_reduced
from clipcheck.recording.rank.call_sites import call_site
from clipcheck.recording.rank.calls import watch_calls
from clipcheck.recording.rank.contributions import ContributionWatcher, pieces_by_address
from clipcheck.recording.rank.graphs import Graph
from clipcheck.recording.rank.logged_norms import LoggedNorms
from clipcheck.recording.rank.passes import PassWatcher
from clipcheck.recording.rank.snapshots import L2, Snapshot
from clipcheck.recording.rank.writing import RankWriter

_NEVER_REACHED = 1e6
"""A job that catches the error of a clip with such a max_norm loses only a figure for its log."""


class StepSizes(NamedTuple):
    """How large a step's gradients were on this rank. The probe that follows it is scaled by that."""

    norm: float = 0.0
    """That of the gradients which one clip was given, or the smallest of those."""
    max_norm: float | None = None
    has_fp16: bool = False
    given: Mapping[Address, tuple[str, float]] = {}
    """Each parameter's name, and the norm of its contributions."""


def _has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


@dataclasses.dataclass
class _Call:
    record: ClipCall
    names: set[str]


class StepRecorder:
    """What is known of a step so far. A parameter is written when its optimizer has updated it."""

    def __init__(
        self,
        number: int,
        writer: RankWriter,
        find: Callable[[Sequence[Tensor]], Parameters],
        contributions: ContributionWatcher,
        is_probe: bool,
    ) -> None:
        self.number, self._writer, self._find = number, writer, find
        self.contributions, self.is_probe = contributions, is_probe
        self.sizes = StepSizes()
        self.watcher = PassWatcher()
        self.norm_type: float | None = None
        self.has_clip = False
        self.scaler: Any = None
        self.knows_scale = False
        """Whether the job has asked for the loss scale since its last backward pass."""
        self.unscaled: set[int] = set()
        self.spoiled: list[Holder] = []
        """Parameters whose gradients were last seen to hold NaN or infinity."""
        self._listening = contextlib.ExitStack()
        self._logged = LoggedNorms()
        self._sites: dict[str, str] = {}
        self._consumed: Snapshot = {}
        self._weights: Snapshot = {}
        self._first_weights: Snapshot = {}
        """An optimizer such as LBFGS moves the weights between calls of its closure."""
        self._tables: Snapshot = {}
        self._updating: dict[int, Holder] = {}
        self._written: set[str] = set()
        self._exchanges = contextlib.ExitStack()
        self._exchanged: int | None = None
        """How many elements the update under way has given to collectives. None until that is watched."""
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._before: Snapshot = {}
        self._norms: Sequence[float] = L2
        self._found_by: Literal["clip", "norm", "backward", ""] = ""
        self._calls: list[_Call] = []
        self._open: tuple[ClipRequest, _Call] | None = None
        self._clipped: set[str] = set()
        self._overlap = False
        self._clip_value: float | None = None
        self._by_hand: NormWatcher | None = None
        self._scalars: tuple[tuple[float, bool], ...] = ()

    def stop_listening(self) -> None:
        """Stop waiting for a hand-written clip to compute its norm."""
        self._listening.close()

    def close(self) -> None:
        """Leave nothing of this step in the job."""
        self.stop_listening()
        self._logged.stop()
        self._exchanges.close()
        self.contributions.close()

    def _note_site(self, call: Call) -> None:
        if site := call_site():
            self._sites[call.value] = site

    def _loss_scale(self, holder: Holder) -> float:
        return 1.0 if id(holder.tensor) in self.unscaled else self.watcher.passes.loss_scale

    def before_backward(self, outputs: Sequence[Any], has_own_hooks: bool) -> None:
        """More is added to the gradients, so what was seen of them is out of date."""
        self._note_site(Call.BACKWARD)
        follows_clip = bool(self._clipped)
        self.watcher.passes.early_clips += follows_clip
        self._forget_gradients()
        self.knows_scale = False
        if self.scaler is not None:
            self.watcher.passes.loss_scale = torch_private.loss_scale(self.scaler)
        graph, inputs = Graph(outputs), self.watcher.take_inputs()
        self.watcher.before_backward(graph.nodes)
        self.spoiled = snapshots.first_nonfinite(self.spoiled)
        self.contributions.begin_pass(
            outputs,
            inputs=inputs,
            follows_clip=follows_clip,
            adds_to_nonfinite=bool(self.spoiled),
            may_rescale=has_own_hooks,
        )
        self.contributions.watch(graph)

    def keep_tables(self, parameters: Parameters) -> None:
        """Take the weights that the backward pass itself will update. Call it before the step's first."""
        self._tables = snapshots.of_weights(parameters.tables())

    def before_replay(self, passes: int, earlier: Passes) -> None:
        """A CUDA graph adds to the gradients. It is taken to compute as the step before did."""
        self._forget_gradients()
        self.watcher.note_replay(passes, earlier)
        if self.scaler is not None:
            self.watcher.passes.loss_scale = torch_private.loss_scale(self.scaler)

    def after_backward(self) -> None:
        """Write what the pass has given."""
        for term in self.contributions.end_pass():
            if term.kind == CROSS_ENTROPY and term.weight > 0:
                self.watcher.passes.token_weights.append((term.weight, term.total))

    def await_hand_written_clip(self, tell: Callable[..., None]) -> None:
        """Keep the gradients as they are now, and have the recorder told of each norm that the job may compute."""
        parameters = self._find(())
        self._before = snapshots.of_gradients(parameters.with_gradients(), self._loss_scale, with_checksums=False)
        self._found_by, self._by_hand = "backward", NormWatcher(parameters)
        self._note_spoiled(parameters.with_gradients())
        self._listening.enter_context(torch_private.watch_reductions(functools.partial(tell, self.before_reduction)))
        if self.is_probe:
            note = functools.partial(tell, self._by_hand.note_scalars)
            self._listening.enter_context(watch_calls(note))

    def _note_spoiled(self, holders: Sequence[Holder]) -> None:
        names = {name for name, summary in self._before.items() if not math.isfinite(summary.powers[2.0])}
        self.spoiled = [holder for holder in holders if not holder.is_master and not names.isdisjoint(holder.names)]

    def await_late_clip(self, optimizer: Any, tell: Callable[..., None]) -> None:
        """Watch what a job that has shown no clip does with its gradients after their update."""
        watcher = LateScaling(self._find(()).of(tensors_of(optimizer)), self._note_late_scaling)
        self._listening.enter_context(watch_calls(functools.partial(tell, watcher.note_call)))

    def _note_late_scaling(self, factor: float) -> None:
        self._writer.write(Line(late_clip=LateClip(self.number, factor=factor)))

    def before_reduction(self, args: Sequence[Any]) -> None:
        """The job may be about to compute a norm of its gradients by hand."""
        if self._by_hand is not None and self._by_hand.may_be_of_gradients(args):
            if Call.CLIP not in self._sites:
                self._note_site(Call.CLIP)
            self._by_hand.take(lambda: self._find(()).with_gradients(), self._with_usual_norms)

    def _with_usual_norms(self, holders: Sequence[Holder]) -> Snapshot:
        return snapshots.of_gradients(holders, self._loss_scale, NORMS, measured_norm=2.0)

    def _settle_hand_written_clip(self) -> None:
        by_hand, self._by_hand = self._by_hand, None
        if by_hand is not None and self._found_by == "backward":
            self._scalars = tuple(by_hand.scalars)
        if by_hand is not None and self._found_by == "backward" and (before := by_hand.before_the_clip()) is not None:
            self._before, self._found_by, self._norms = before, "norm", NORMS

    def before_clip_by_value(self, limit: float | None) -> None:
        """Take the gradients, unless a clip already has. Like one that is written by hand, it shows no norm."""
        if self._found_by in ("", "backward"):
            self.stop_listening()
            self._note_site(Call.CLIP)
            self._before = self._with_usual_norms(self._find(()).with_gradients())
            self._found_by, self._norms, self._clip_value = "norm", NORMS, limit

    def before_clip(self, function: str, request: ClipRequest, tell: Callable[..., None]) -> None:
        """Take the gradients that an outermost clip is given, unless an earlier call has clipped them."""
        self.stop_listening()
        self._note_site(Call.CLIP)
        self.has_clip = True
        parameters = self._find(request.parameters or ())
        holders = parameters.with_gradients() if request.parameters is None else parameters.of(request.parameters)
        given = [holder for holder in holders if holder.gradient is not None]
        holders = [holder for holder in given if self._written.isdisjoint(holder.names)]
        names = {name for holder in holders for name in holder.names}
        max_norm, norm_type = as_number(request.max_norm), as_number(request.norm_type) or self.norm_type
        if given and not names and self._found_by != "clip" and max_norm is not None and norm_type in (None, 2):
            self._writer.write(Line(late_clip=LateClip(self.number, max_norm)))
        if names & self._clipped or (self._written and not names):
            is_repeat = any(names <= call.names and max_norm == call.record.max_norm for call in self._calls)
            self._overlap |= bool(names) and max_norm != math.inf and not is_repeat and request.given_norm is None
            return
        if self._found_by != "clip":
            self._before, self._found_by = {}, "clip"
            self._norms = NORMS if norm_type is None else tuple(dict.fromkeys((2.0, norm_type)))
        self._calls = [call for call in self._calls if call.names.isdisjoint(names)]  # those only measured
        if max_norm != math.inf:
            self._clipped |= names
        carried = max((self._loss_scale(holder) for holder in holders), default=1.0)
        self.watcher.passes.loss_scale = max(self.watcher.passes.loss_scale, request.loss_scale)
        scale_of = self._loss_scale if request.loss_scale == 1 else lambda _: request.loss_scale
        measured = norm_type if norm_type in self._norms else 2.0

        def take() -> None:
            self._before |= snapshots.of_gradients(holders, scale_of, self._norms, measured_norm=measured)

        take()
        if request.given_norm is None and not self._updating and not function.startswith("torch.") and _has_peers():
            self._listening.enter_context(before_norm_of_reduced(functools.partial(tell, take)))
        self._note_spoiled(holders)
        if request.loss_scale != 1:  # the engine takes it out, also of the master weights' gradients
            self.unscaled.update(id(holder.tensor) for holder in parameters if not names.isdisjoint(holder.names))
        self._look_for_16_bits(parameters, holders)
        pieces = tuple(self._writer.number(self._before[name].piece) for name in sorted(names) if name in self._before)
        is_given = request.given_norm is not None
        record = ClipCall(function, pieces, max_norm, norm_type, is_given=is_given, loss_scale=carried)
        self._open = request, _Call(record, names)

    def inner_clip(self, request: ClipRequest) -> None:
        """A user's own clip that calls a known one shows its max_norm there."""
        if self._open is not None and self._open[1].record.max_norm is None:
            call = self._open[1]
            call.record = dataclasses.replace(call.record, max_norm=as_number(request.max_norm))

    def after_clip(self, result: Any, has_raised: bool) -> None:
        """Note the norm of the outermost clip."""
        if self._open is not None:
            self.stop_listening()
            (request, call), self._open = self._open, None
            value = result if request.given_norm is None else request.given_norm
            norm, record = read_local_norm(value), call.record
            scale, max_norm = request.loss_scale, record.max_norm
            if self.knows_scale and record.loss_scale != 1 and not self.unscaled:  # it has scaled max_norm to match
                scale, max_norm = record.loss_scale, max_norm and max_norm / record.loss_scale
            if has_raised and (max_norm or 0) >= _NEVER_REACHED:
                max_norm = math.inf
            number = norm.value and norm.value / scale
            call.record = dataclasses.replace(
                record, max_norm=max_norm, norm=number, reduction=norm.reduction, team=norm.team
            )
            self._calls.append(call)
            if isinstance(value, DTensor) and norm.reduction:
                self._logged.watch(value, functools.partial(self._note_logged, scale))
        if self._updating:  # the clip is called inside the optimizer's step
            self._consumed |= snapshots.of_gradients(self._updating.values(), self._loss_scale, self._norms)

    def _note_logged(self, scale: float, value: float) -> None:
        with contextlib.suppress(OSError):
            self._writer.write(Line(logged=LoggedNorm(self.number, value / scale)))

    def _look_for_16_bits(self, parameters: Parameters, holders: Sequence[Holder]) -> None:
        """Compiled code and DDP's communication hooks may round to 16 bits where no hook sees it."""
        wrappers = [module for module in parameters.modules if isinstance(module, DistributedDataParallel)]
        if self.watcher.is_opaque or any(map(torch_private.has_communication_hook, wrappers)):
            ranks = dist.get_world_size() if dist.is_initialized() else 1
            votes = []
            for holder in holders:
                gradient = None if holder.gradient is None else torch_private.local(holder.gradient)
                if gradient is not None and gradient.ndim > 1 and not gradient.is_sparse:
                    votes.append(precision.came_from_16_bits(gradient, ranks))
            if votes.count(True) > votes.count(False):
                self.watcher.note_dtypes(["bf16"])

    def before_update(self, tensors: Sequence[Tensor], factor: float, gradients: Sequence[Tensor]) -> None:
        """Take the weights, and the gradients that an optimizer is about to consume, times what it multiplies by."""
        self.stop_listening()
        self._note_site(Call.STEP)
        self._settle_hand_written_clip()
        parameters = self._find(tensors)
        holders = [holder for holder in parameters.of(tensors) if self._written.isdisjoint(holder.names)]
        holders = [holder for holder in holders if holder not in parameters.tables()] if self._tables else holders
        self._updating |= {id(holder.tensor): holder for holder in holders}
        self._weights |= snapshots.of_weights(holders)
        self._first_weights = self._weights | self._first_weights
        given = dict(zip(map(id, tensors), gradients, strict=False))
        for holder in holders if given else ():
            holder.find_gradient = functools.partial(given.get, id(holder.tensor))
        self._consumed |= snapshots.of_gradients(holders, lambda holder: self._loss_scale(holder) / factor, self._norms)
        if self._found_by != "clip":
            self._look_for_16_bits(parameters, holders)
        self.contributions.name_sources(parameters)
        if self._exchanged is None and _has_peers():
            self._exchanged = 0
            self._exchanges.enter_context(torch_private.watch_exchanges(self._note_exchange))

    def _note_exchange(self, elements: int) -> None:
        self._exchanged = (self._exchanged or 0) + elements

    def after_update(self, optimizer: Any, has_trained: bool, with_frozen: bool) -> bool:
        """Write what the optimizer has updated, and return whether any update so far has changed a weight."""
        tensors = tensors_of(optimizer)
        holders = [self._updating.pop(id(tensor)) for tensor in tensors if id(tensor) in self._updating]
        if tensors and not holders and self._written:
            return has_trained
        exchanged = self._exchanged or 0
        if not self._updating:  # otherwise this optimizer is inside another
            self._exchanges.close()
            self._exchanged = None
        updated, first = snapshots.of_weights(holders), self._first_weights
        has_trained |= any(updated[name].checksum != first[name].checksum for name in updated.keys() & first.keys())
        parameters = self._find(())
        if not self._written:
            parameters.keep_names()
        names = [name for holder in holders for name in holder.names]
        weights = [self._weights.pop(name) for name in names if name in self._weights]
        consumed = [self._consumed.pop(name) for name in names if name in self._consumed]
        if with_frozen and not self._written:
            frozen = [holder for holder in parameters if not (holder.tensor.requires_grad or holder.is_master)]
            frozen = [holder for holder in frozen if holder.piece.name not in self._tables]
            weights += snapshots.of_weights(holder for holder in frozen if holder not in holders).values()
        if self._tables and holders:
            weights, self._tables = [*weights, *self._tables.values()], {}
            updated |= snapshots.of_weights(parameters.tables())
        self._written.update(names)
        pieces = [summary.piece for summary in consumed]
        self.watcher.note_dtypes([*precision.declared_dtypes(parameters.modules), *(piece.dtype for piece in pieces)])
        layers = [module for module in parameters.modules if id(module) in self.watcher.stalling_layers]
        stalling = parameters.of(tensor for layer in layers for tensor in nn.Module.parameters(layer))
        stalled = {name for holder in stalling for name in holder.names}
        self._note_sizes(parameters, {summary.piece.name: summary for summary in consumed} | self._before)
        count = optimizers.count_of(optimizer)
        self._write(
            names,
            device=next((torch_private.local(holder.tensor).device.type for holder in holders), ""),
            weights=snapshots.write_block(self._writer, weights),
            consumed=snapshots.write_block(self._writer, consumed),
            updated=snapshots.write_block(self._writer, list(updated.values())),
            groups=tuple(self._group(group, count, parameters, updated) for group in groups_of(optimizer)),
            exchanged=exchanged,
            is_bare=isinstance(optimizer, BareOptimizer),
            scalars=self._scalars,
            clip_value=self._clip_value,
            has_trained=has_trained,
            sites=self._sites,
            wrappers=frameworks.wrappers(parameters.modules),
            stalled=tuple(self._writer.number(piece) for piece in pieces if piece.name in stalled),
        )
        return has_trained

    def _group(self, group: dict[str, Any], count: int, parameters: Parameters, updated: Snapshot) -> Group:
        names = [name for holder in parameters.of(group["params"]) for name in holder.names if name in updated]
        pieces = tuple(self._writer.number(updated[name].piece) for name in names)
        return Group(pieces, optimizers.settings_of(group), count)

    def _note_sizes(self, parameters: Parameters, gradients: Snapshot) -> None:
        calls = [call for call in self._calls if call.record.max_norm not in (None, math.inf)]
        norms = [self.sizes.norm]
        for names in [call.names for call in calls] or [set(gradients)]:
            norms.append(math.sqrt(sum(gradients[name].powers[2.0] for name in names if name in gradients)))
        limits = [self.sizes.max_norm, *(call.record.max_norm for call in calls)]
        powers, pieces = self.contributions.powers, pieces_by_address(parameters)
        self.sizes = StepSizes(
            min(filter(None, norms), default=0.0),
            max(filter(None, limits), default=None),
            "fp16" in self.watcher.passes.dtypes,
            {address: (piece.name, math.sqrt(powers[address])) for address, piece in pieces.items()},
        )

    def has_written(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether each of these tensors that has a gradient has been updated."""
        holders = self._find(()).of(tensors)
        return all(holder.gradient is None or self._written.issuperset(holder.names) for holder in holders)

    def skip(self) -> None:
        """Write the step as one whose update a GradScaler left out."""
        self.stop_listening()
        self.spoiled = snapshots.first_nonfinite(holder for holder in self._find(()) if not holder.is_master)
        self._write((), is_skipped=True)

    def _write(self, names: Sequence[str], **fields: Any) -> None:
        """A clip is written with all that it was given, since it counts parameters that no optimizer may hold."""
        wanted = [*names, *sorted({name for call in self._calls for name in call.names})]
        before = [self._before.pop(name) for name in dict.fromkeys(wanted) if name in self._before]
        block = snapshots.write_block(self._writer, before) if before else None
        clips = tuple(call.record for call in self._calls)
        self._calls = []
        update = Update(self.number, self.watcher.passes, before=block, found_by=self._found_by, clips=clips, **fields)
        self._writer.write(
            Line(update=dataclasses.replace(update, clips_overlap=self._overlap, is_probe=self.is_probe))
        )
