"""Follows a job from step to step, and records those that its schedule wants.

A step ends with the last update before the next forward or backward pass. So several optimizers can share one step.
A job that is to be stopped is held inside the last of those updates, before the script can save what it has trained.
"""

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcheck.capture.clips import Clip, WatchedCall
from clipcheck.capture.frameworks import deepspeed, megatron
from clipcheck.capture.heap import Heap
from clipcheck.capture.leaves import Address, Leaves
from clipcheck.capture.parameters import Parameters, optimizers_in, tensors_of
from clipcheck.capture.returned import as_number
from clipcheck.core.recording_format import UNRECORDED_FILE, Line, Passes, Settings
from clipcheck.recording.rank import initial_weights, snapshots
from clipcheck.recording.rank.bare_updates import BareOptimizer
from clipcheck.recording.rank.contributions import ContributionWatcher
from clipcheck.recording.rank.final_weights import FinalWeightsWatcher
from clipcheck.recording.rank.graphs import Graph
from clipcheck.recording.rank.optimizers import Overflows
from clipcheck.recording.rank.parking import park
from clipcheck.recording.rank.schedule import Schedule
from clipcheck.recording.rank.step import StepRecorder, StepSizes
from clipcheck.recording.rank.writing import RankWriter
from clipcheck.torch_private import local, stored_values

_MOST_PASSES_WITHOUT_OPTIMIZER, _MOST_PASSES_IN_A_STEP = 20, 2048
"""A job that is to be stopped is taken to have no step that can be seen, after this many backward passes."""
_MOST_SPOILED_WINDOWS = 50
"""The same, in steps' worth of passes, for a job whose gradients stay NaN or infinite."""
_MOST_PROBED_WINDOWS = 8
"""A job may throw a step away for its norm. After this many, the probe gives it ordinary gradients again."""


class Recorder:
    """Each public method is an event, which `Hooks` passes on."""

    def __init__(
        self, settings: Settings, writer: RankWriter, watch_modules: Callable[[bool], None], tell: Any
    ) -> None:
        self._settings, self._writer, self._watch_modules, self._tell = settings, writer, watch_modules, tell
        self._heap = Heap()
        self._parameters: Parameters | None = None
        self._has_scanned = self._has_begun = self._has_trained = self._has_clip = False
        self._has_run_backward = False
        """Until it has, the job may set its gradients by hand, and a clip or an update begins a step."""
        self._is_dummy = False
        """Whether the update under way is none: it has overflowed, or only makes the optimizer's state."""
        self._said: set[str] = set()
        self._schedule = Schedule(settings)
        self._guarded = functools.partial(tell, "run")
        self._has_ended = False
        """Whether the current step has had an update, or been skipped."""
        self._is_training = False
        """Whether the outermost module that is running takes part in a step."""
        self._scaler: Callable[[], Any] = lambda: None
        self._step: StepRecorder | None = self._new_step()
        self._thread = threading.get_ident()
        self._module_depth = self._backward_depth = self._clip_depth = 0
        self._before_consuming: Callable[[int, Parameters], None] = lambda step, parameters: None
        self._updates = self._most_updates = 0
        """How many optimizers have stepped in the current step, and in any earlier one."""
        self._passes = 0
        """How many backward passes the current step has had."""
        self._earlier_passes, self._earlier_sizes = 0, StepSizes()
        """Those of the step before, and the sizes in the last step that made an update."""
        self._probe_factors: Callable[[StepSizes], Callable[[Address], float]] | None = None
        self._bare: BareOptimizer | None = None
        self._has_bare_updates = self._has_own_hooks = False
        self._final_weights: weakref.WeakKeyDictionary[Any, FinalWeightsWatcher] = weakref.WeakKeyDictionary()
        self._overflows = Overflows(writer)
        self._earlier_seen = Passes()
        """What was seen of the passes in the last recorded step."""
        atexit.register(self._guarded, self._end_bare_update)
        atexit.register(self._guarded, self._overflows.write)

    @property
    def is_watching(self) -> bool:
        """Whether the current step is recorded."""
        return self._step is not None

    def stand_aside(self) -> None:
        """Take back whatever the current step has put into the job."""
        if self._step is not None:
            self._step.close()
        if self._bare is not None:
            self._bare.close()
        self._step = self._parameters = self._bare = None

    def run(self, hook: Callable[..., Any], *details: Any) -> Any:
        """One of the recorder's further hooks has fired."""
        return hook(*details)

    # What a trial asks

    def listen(self, before_consuming: Callable[[int, Parameters], None]) -> None:
        """Have a function told of the step and the parameters, whenever an optimizer is about to use the gradients."""
        self._before_consuming = before_consuming

    def probe_with(self, factors: Callable[[StepSizes], Callable[[Address], float]]) -> None:
        """Have the probe's gradients scaled by what a function makes of the step before."""
        self._probe_factors = factors

    def step_ahead(self) -> int | None:
        """Return the number of the step that the next pass belongs to, or None if that is past those asked for."""
        if self._bare is not None and self._bare.is_updating:
            self._end_bare_update()
        number = self._schedule.number + self._has_ended
        return None if self._schedule.is_probe(number) or (self._has_ended and self._schedule.is_last) else number

    def parameters(self, seen: Sequence[Any] = ()) -> Parameters:
        """Return the parameters as they are now. `seen` are models or optimizers that a scan of the heap could miss."""
        wanted = [tensor for thing in seen for tensor in tensors_of(thing)]
        for thing in seen:
            self._heap.add(thing)
        self._parameters = None
        parameters = self._find(wanted)
        self._parameters = None  # wrappers may yet replace them
        self._has_scanned &= self._has_run_backward
        return parameters

    # Steps

    def _new_step(self) -> StepRecorder:
        number, leaves = self._schedule.number, Leaves(self._heap, self._passing_parameters)
        contributions = ContributionWatcher(number, self._writer, leaves, self._guarded)
        return StepRecorder(number, self._writer, self._find, contributions, self._schedule.is_probe(number))

    def _end_step(self) -> None:
        schedule, self._has_ended = self._schedule, True
        if schedule.number <= 2:
            schedule.read_loaders(self._heap)
            if schedule.short_window:
                self._writer.write(Line(short_window=schedule.short_window))
        self._watch_modules(schedule.is_wanted(schedule.number + 1) or schedule.is_last)
        if schedule.is_last:
            self._writer.mark("done")
        elif schedule.is_probe(schedule.number + 1):
            self._writer.mark("probing")

    def _begin_pass(self) -> None:
        if self._step is not None:
            self._step.stop_listening()
        self._end_bare_update()
        if not self._has_ended:
            return
        if self._schedule.is_last:
            park(self._writer)
        spoiled = [] if self._step is None else self._step.spoiled
        if self._step is not None:
            self._has_clip |= self._step.has_clip
            self._earlier_seen = self._step.watcher.passes
            self._earlier_sizes = self._step.sizes if self._step.sizes.given else self._earlier_sizes
        self.stand_aside()
        self._schedule.number += 1
        self._has_ended, self._earlier_passes, self._passes = False, self._passes, 0
        self._updates, self._most_updates = 0, max(self._updates, self._most_updates)
        if self._schedule.is_wanted(self._schedule.number):
            self._step = self._new_step()
            self._step.spoiled = spoiled

    def _stop_if_no_step_comes(self) -> None:
        if self._passes == _MOST_PASSES_WITHOUT_OPTIMIZER and not self._has_optimizer():
            if self._passing_parameters().with_gradients():
                return
            why = f"it made {self._passes} backward passes, and has no torch.optim.Optimizer and no module to train"
        elif self._step and self._step.spoiled and self._passes > _MOST_SPOILED_WINDOWS * self._earlier_passes > 0:
            why = f"it made {self._passes - 1} backward passes without an update, and its gradients are not finite"
        elif self._passes > _MOST_PASSES_IN_A_STEP:
            why = f"it made {_MOST_PASSES_IN_A_STEP:,} backward passes without an update"
        else:
            return
        (self._writer.folder / UNRECORDED_FILE).write_text(why, encoding="utf-8")
        self._writer.mark("done")
        park(self._writer)

    def _has_optimizer(self) -> bool:
        """A script may make its optimizer after a first backward pass, so the heap is scanned more than once."""
        if not optimizers_in(self._heap) and not self._has_bare_updates:
            self._heap.scan()
        return bool(optimizers_in(self._heap))

    def _passing_parameters(self) -> Parameters:
        """Return the parameters as they are in the midst of a step. FSDP has yet to put the sharded ones back."""
        kept = self._parameters
        parameters, self._parameters = self._find(()), kept
        return parameters

    def _find(self, wanted: Sequence[Tensor]) -> Parameters:
        """Return this step's parameters. The heap is scanned again only if some tensor is not among them."""
        if self._parameters is None and self._has_scanned:
            self._parameters = Parameters(self._heap, self._settings.declared)
        if self._parameters is None or not self._parameters.knows(wanted):
            self._heap.scan()
            self._has_scanned = True
            self._parameters = Parameters(self._heap, self._settings.declared)
            self._writer.write(Line(axes=self._parameters.declared.axes))
            for note in self._parameters.declared.notes:
                self._say(note)
        return self._parameters

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            self._writer.write(Line(note=note))

    def _set_initial_weights(self) -> None:
        self._has_begun, settings = True, self._settings
        if not (settings.keep_weights or settings.start_from or settings.nudge):
            return
        parameters = self.parameters()
        with snapshots.reading():
            if settings.start_from and (missing := initial_weights.start_from(parameters, Path(settings.start_from))):
                more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
                self._say(f"--start-from has no weights of the name and shape of `{missing[0]}`{more}.")
            if settings.nudge:
                initial_weights.nudge(parameters, settings.nudge)
            if settings.keep_weights:
                initial_weights.keep(parameters, self._writer)

    # Forward and backward passes

    def _is_in_forward(self) -> bool:
        """Checkpointing calls modules again during the backward pass, and other threads may call their own."""
        return not self._backward_depth and (not self._module_depth or threading.get_ident() == self._thread)

    def before_module(self, module: nn.Module, args: Sequence[Any]) -> None:
        """Any module is about to run."""
        if not self._is_in_forward():
            return
        self._module_depth += 1
        if self._module_depth == 1:
            self._thread = threading.get_ident()
            self._is_training = torch.is_grad_enabled() and _has_trainable_parameters(module)
            if self._is_training:
                self._heap.add(module)
                if not self._has_begun:
                    self._set_initial_weights()
                self._begin_pass()
                if self._step is not None:
                    self._step.watcher.enter_model()
        if self._step is not None and self._is_training:
            self._step.watcher.enter_module(module, args)

    def after_module(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Any module has run."""
        if self._module_depth and self._is_in_forward():
            self._module_depth -= 1
            if not self._module_depth and self._is_training and self._step is not None:
                self._step.watcher.leave_model(module, args, kwargs)

    def note_own_hook(self) -> None:
        """The job has put a hook on the gradient of an activation."""
        self._has_own_hooks = True

    def before_backward(self, outputs: Sequence[Any], accumulates: bool) -> None:
        """`backward` is called or, if it does not accumulate, `torch.autograd.grad`."""
        self._backward_depth += 1
        self._has_run_backward = True
        if self._backward_depth > 1:
            if self._step is not None and accumulates:
                self._step.contributions.watch(Graph(outputs))
            return
        self._begin_pass()
        self._passes += accumulates
        if self._settings.steps is not None and accumulates:
            self._stop_if_no_step_comes()
        if self._step is not None and self._step.is_probe:
            self._scale_probe(self._step.contributions)
        if self._step is not None and accumulates and self._passes == 1 and "torchrec" in sys.modules:
            self._step.keep_tables(self._passing_parameters())
        if self._step is not None and accumulates:
            self._step.scaler = self._scaler()
            self._step.before_backward(outputs, self._has_own_hooks)

    def _scale_probe(self, contributions: ContributionWatcher) -> None:
        if self._earlier_passes and self._passes > _MOST_PROBED_WINDOWS * self._earlier_passes:
            contributions.factor_of = None
        elif contributions.factor_of is None and self._probe_factors is not None:
            contributions.factor_of = self._probe_factors(self._earlier_sizes)

    def take_asked(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> Sequence[Any] | None:
        """`torch.autograd.grad` is about to return. Returns what takes the place of its results."""
        if self._step is None or self._backward_depth > 1:
            return None
        self._step.contributions.begin_pass((), is_asked=True)
        returned = self._step.contributions.take_asked(inputs, gradients)
        self._step.contributions.end_pass()
        return returned

    def after_backward(self, accumulates: bool) -> None:
        """That call has returned or raised."""
        self._backward_depth -= 1
        if self._backward_depth or not accumulates:
            return
        if self._step is None:
            if self._has_bare_updates and self._passes == self._earlier_passes:  # nothing else shows where it ends
                self._end_step()
            return
        self._step.after_backward()
        self._await_clip_or_update()

    def _await_clip_or_update(self) -> None:
        if self._step is None or self._has_ended:
            return
        if not self._has_clip and not self._settings.named_clip:
            self._step.await_hand_written_clip(self._guarded)
        if not self._has_optimizer():
            self._bare = BareOptimizer(self._find(()).with_gradients(), functools.partial(self._tell, "before_write"))
        self._parameters = None  # under a pipeline, FSDP has yet to put the sharded parameters back

    # CUDA graphs

    def before_capture(self) -> None:
        """Nothing of the recorder's may run inside a capture."""
        if self._step is not None:
            self._step.stop_listening()

    def before_replay(self, passes: int) -> None:
        """A graph is about to be replayed that holds so many backward passes, or else an update."""
        if passes:
            self._has_run_backward = True
            self._begin_pass()
            self._passes += passes
        if self._step is not None and passes:
            self._step.before_replay(passes, self._earlier_seen)

    def after_replay(self, optimizers: Sequence[Any]) -> None:
        """That graph has run, with the updates of these optimizers. Of such a step, only its weights can be seen."""
        if not optimizers:
            self._await_clip_or_update()
            return
        is_wanted = self._step is not None
        self.stand_aside()
        if is_wanted:
            self._writer.write(Line(replayed=self._schedule.number))
        self._is_dummy = False
        for optimizer in optimizers:
            if is_wanted:
                self._await_final_weights(optimizer)
                if (final := self._final_weights.get(optimizer)) is not None:
                    final.write(self._schedule.number)
            self.after_update(optimizer, ())

    # Clips and loss scales

    def note_norm_type(self, norm_type: Any) -> None:
        """The job calls torch's `get_total_norm`. It will most likely go on to a clip that takes the result."""
        if self._step is not None:
            self._step.norm_type = as_number(norm_type)

    def before_clip_by_value(self, limit: Any) -> None:
        """The job calls torch's `clip_grad_value_`."""
        if self._step is not None and not self._clip_depth and not self._has_ended:
            self._step.before_clip_by_value(as_number(limit))

    def before_clip(self, clip: Clip, call: WatchedCall) -> None:
        """A clip is called, perhaps by another."""
        self._clip_depth += 1
        if not self._has_run_backward:
            self._begin_pass()
        if self._step is not None and call.values:
            if self._clip_depth == 1:
                self._step.before_clip(clip.target, clip.read(call), self._guarded)
            else:
                self._step.inner_clip(clip.read(call))

    def after_clip(self, result: Any, has_raised: bool) -> None:
        """That call has returned or raised."""
        self._clip_depth -= 1
        if self._step is not None and not self._clip_depth:
            self._step.after_clip(result, has_raised)
            if has_raised:
                self._say("Its clip raises an error.")

    def after_scaler(self, method: str, scaler: Any, argument: Any) -> None:
        """A method of an enabled GradScaler has returned."""
        if method == "scale":
            self._scaler = weakref.ref(scaler)
        elif method == "update" and not self._has_ended:
            if self._step is not None:
                self._step.skip()
            self._writer.write(Line(skipped=self._schedule.number))
            self._schedule.note_skip()
            self._end_step()
            if self._schedule.is_last:
                park(self._writer)
        elif method == "unscale_" and self._step is not None:
            self._step.unscaled.update(map(id, tensors_of(argument)))
        elif method == "get_scale" and self._step is not None:
            self._step.knows_scale = True

    # Updates

    def before_update(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        """An optimizer's step is called. If it has a closure, the gradients exist only once that has run."""
        if megatron.is_inner_optimizer(self._heap, optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self._bare is not None:  # the script has made an optimizer after all
            self._bare.close()
            self._bare = None
        self._is_dummy = not (callable(closure) or self._has_run_backward or _has_gradients(optimizer))
        if (overflow := getattr(optimizer, "found_inf", None)) is not None:  # a GradScaler calls a fused one anyway
            if self._step is None:
                self._overflows.keep(self._schedule.number, overflow)
            else:
                self._is_dummy = bool(as_number(overflow))
        if self._is_dummy:
            return None
        if not callable(closure):
            if not self._has_run_backward:
                self._begin_pass()
            self.consume(optimizer, *deepspeed.given_to_step(kwargs))
            return None
        if self._step is None and not self._schedule.is_wanted(self._schedule.number + 1):
            return None

        def watched(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._tell("consume", optimizer)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})

    def consume(self, optimizer: Any, factor: float = 1.0, gradients: Sequence[Tensor] = ()) -> None:
        """An optimizer is about to use its tensors' gradients, or those that it is given, times a factor."""
        if self._step is not None:
            if optimizer is not self._bare and self._heap.add(optimizer):
                self._parameters = None
            self._step.before_update(tensors_of(optimizer), factor, gradients)
            if not self._step.is_probe:
                self._before_consuming(self._schedule.number, self._find(()))

    def before_write(self, function: str, args: Sequence[Any]) -> None:
        """A function is called that may write to a weight, in a job that has no torch optimizer."""
        if self._bare is not None and self._bare.is_written_by(function, args):
            self._bare.is_updating = True
            self.consume(self._bare)

    def _end_bare_update(self) -> None:
        bare, self._bare = self._bare, None
        if bare is not None:
            bare.close()
            if bare.is_updating and not self._has_optimizer():
                self._has_bare_updates = True
                self.after_update(bare, ())

    def after_update(self, optimizer: Any, notes: Sequence[str]) -> None:
        """An optimizer's step has returned."""
        if self._is_dummy or megatron.is_inner_optimizer(self._heap, optimizer):
            return
        for note in notes:
            self._say(note)
        if self._step is not None:
            is_first = self._schedule.counted(self._schedule.number) == 1
            self._has_trained = self._step.after_update(optimizer, self._has_trained, is_first)
            self._await_final_weights(optimizer)
            if self._settings.probes and not (self._has_clip or self._step.has_clip or self._has_bare_updates):
                self._step.await_late_clip(optimizer, self._guarded)
        elif (final := self._final_weights.get(optimizer)) is not None:
            final.note_update(self._schedule.number)
        self._end_step()
        self._updates += 1
        if self._schedule.is_last and self._is_last_update():
            park(self._writer)

    def _await_final_weights(self, optimizer: Any) -> None:
        if (earlier := self._final_weights.pop(optimizer, None)) is not None:
            earlier.finalizer.detach()
        has_replicas = dist.is_initialized() and dist.get_world_size() > 1
        if has_replicas and not self._has_bare_updates and (holders := self._find(()).of(tensors_of(optimizer))):
            self._final_weights[optimizer] = FinalWeightsWatcher(optimizer, holders, self._writer, self._guarded)

    def _is_last_update(self) -> bool:
        """Earlier steps show how many optimizers there are. In the first, one may still hold gradients."""
        if self._most_updates or self._step is None:
            return self._updates == self._most_updates
        optimized = [tensor for known in optimizers_in(self._heap) for tensor in tensors_of(known)]
        return not self._backward_depth and self._step.has_written(optimized)


def _has_gradients(optimizer: Any) -> bool:
    with snapshots.reading():
        gradients = [tensor.grad for tensor in tensors_of(optimizer)]
        return any(stored_values(local(gradient)).any() for gradient in gradients if gradient is not None)


def _has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in nn.Module.parameters(module))
