"""Carries out a run's instructions in one process, at the right moments of each step."""

import functools
import os
import pickle
import socket
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from clipcheck import torch_private
from clipcheck.aligning.rank import dropout, graphs, loaders, probe, weights, writes
from clipcheck.aligning.rank.batches import Batches, LossWatch
from clipcheck.aligning.records import (
    INSTRUCTIONS_FILE,
    LOG_SUFFIX,
    Event,
    Instructions,
    LoadedLate,
    Trouble,
    append_to_log,
)
from clipcheck.capture.frameworks import olmo_core
from clipcheck.capture.parameters import Parameters, tensors_of
from clipcheck.capture.tensors import own_rank
from clipcheck.core.errors import NO_ROOM
from clipcheck.core.recording_format import REFUSED_FILE
from clipcheck.core.wrapping import Function, wrap, wrap_on_import
from clipcheck.recording.rank import snapshots
from clipcheck.recording.rank.cuda_graphs import is_capturing
from clipcheck.recording.rank.graphs import graph_nodes
from clipcheck.recording.rank.hooks import Hooks


class Trial:
    """Its hooks lie around the recorder's, so the recorder sees the weights and the data that the job really uses."""

    def __init__(self, folder: Path, launch: Path, hooks: Hooks) -> None:
        self._folder, self._launch, self._hooks = folder, launch, hooks
        self._instructions: Instructions = pickle.loads((folder / INSTRUCTIONS_FILE).read_bytes())
        self._batches = Batches(self._instructions, self._log, self._step_ahead)
        self._loss_watch = LossWatch(functools.partial(self._exchange, self._batches.into_loss))
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._begun_step = self._kept_step = 0
        self._first_node: int | None = None
        """The sequence number of the first autograd node that was made after the initial weights were loaded."""
        self._is_in_step = self._has_failed = False

    def install(self) -> None:
        """Hook into torch, which has just been imported."""
        writes.guard(self._folder / "writes", self._launch)
        if self._instructions.turns_dropout_off:
            dropout.turn_off(self._hooks.say)
        if self._instructions.turns_dropout_off or self._instructions.store or self._instructions.probes:
            graphs.turn_off(self._hooks.say)
        if self._instructions.loss_scales:
            wrap(torch.amp, "GradScaler.scale", self._scale)
        self._watch_outermost_modules()
        torch_private.wrap_backward(self._backward)
        loaders.watch(functools.partial(self._exchange, self._batches.from_loader))
        register_optimizer_step_pre_hook(torch_private.never_compiled(self._before_update))
        register_optimizer_step_post_hook(torch_private.never_compiled(self._after_update))
        wrap_on_import(*olmo_core.STEP, self._other_step)

    def _step_ahead(self) -> int | None:
        return self._hooks.tell("step_ahead")

    def _log(self, event: Event) -> None:
        append_to_log(self._folder / f"{socket.gethostname()}-{os.getpid()}{LOG_SUFFIX}", event)

    def _attempt(self, action: Function, *args: Any) -> Any:
        """Run one of the trial's own actions. If it fails, the job goes on, and `parity` learns why."""
        if self._has_failed or is_capturing():
            return None
        try:
            with snapshots.reading():
                return action(*args)
        except Exception as error:
            if isinstance(error, weights.NoRoom) or getattr(error, "errno", None) in NO_ROOM:
                self._refuse(error)
            self._has_failed = True
            self._log(Trouble(traceback.format_exc()))
            return None

    def _refuse(self, error: Exception) -> None:
        why = getattr(error, "strerror", error)
        message = (
            f"there is no room in {self._folder.parent.parent} for the weights that aligning keeps: {why}. "
            "Set TMPDIR to a folder on a larger disk, try a smaller model or fewer --steps, or add --no-align."
        )
        try:
            (self._launch / REFUSED_FILE).write_text(message, encoding="utf-8")
        finally:
            os._exit(1)

    def _exchange(self, exchange: Function, *args: Any) -> Any:
        """Return what is to replace the last argument, which is some data."""
        replaced = self._attempt(exchange, *args)
        return args[-1] if replaced is None else replaced

    # Data

    def _watch_outermost_modules(self) -> None:
        """While a module runs, `__call__` is torch's own again, so inner modules and the compiler meet nothing new."""
        module_type: Any = nn.Module
        real_call = module_type.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or module_type.__call__ is not call:  # torch.compile keeps this function
                return real_call(module, *args, **kwargs)
            if torch_private.is_in_backward() or not _has_parameters(module):
                return real_call(module, *args, **kwargs)
            self._called.add(module)
            self._loss_watch.switch(False)
            is_training = torch.is_grad_enabled()
            if is_training:
                self._begin_pass(module)
                args, kwargs = self._exchange(self._batches.into_model, module, (args, kwargs))
            module_type.__call__ = real_call
            try:
                output = real_call(module, *args, **kwargs)
            finally:
                module_type.__call__ = call
            if is_training:
                self._attempt(self._batches.out_of_model, output)
            self._loss_watch.switch(self._is_in_step and self._touches_data)
            return output

        module_type.__call__ = call

    @property
    def _touches_data(self) -> bool:
        return bool(self._instructions.store or self._instructions.feed)

    # Steps

    def _begin_pass(self, module: nn.Module | None) -> None:
        """A forward pass begins or, where no module was seen, a backward pass."""
        writes.divert(self._folder / "writes", self._launch)
        self._is_in_step = True
        self._hooks.tell("probe_with", probe.factors_after)
        step = self._step_ahead()
        goes_by_step = self._instructions.store or self._instructions.weights or self._instructions.loss_factors
        if step is not None and step != self._begun_step and goes_by_step:
            self._attempt(self._begin_step, step, module)

    def _begin_step(self, step: int, module: nn.Module | None) -> None:
        instructions = self._instructions
        if module is not None and step in instructions.weights:
            weights.reshard(module)
        parameters: Parameters | None = self._hooks.tell("parameters", [] if module is None else [module])
        if instructions.store:
            self._hooks.tell("listen", functools.partial(self._attempt, self._keep_weights))
        if parameters is None or (instructions.has_optimizer and not parameters.has_optimizer):
            return  # the script is still setting up
        is_first, self._begun_step = not self._begun_step, step
        if instructions.store:
            if is_first and instructions.room_for_steps:
                weights.check_room(parameters, self._folder, instructions.room_for_steps)
            if is_first:
                self._log(weights.state_of_buffers(parameters))
            self._log(weights.keep_buffers(parameters, step, Path(instructions.store)))
            if (tables := parameters.tables()) and (is_first or instructions.keeps_later_weights):
                self._log(weights.keep(tables, step, Path(instructions.store)))
        if module is not None and step in instructions.weights:
            weights.load(parameters, instructions.weights[step])
            weights.load_buffers(parameters, instructions.buffers.get(step, {}))
            self._first_node = torch_private.next_sequence_number() if is_first else None

    def _keep_weights(self, step: int, parameters: Parameters) -> None:
        is_first = not self._kept_step
        if step != self._kept_step and (is_first or self._instructions.keeps_later_weights):
            self._kept_step = step
            tables = parameters.tables()  # these have been updated by now, and were kept as the step began
            holders = [holder for holder in parameters if holder not in tables]
            self._log(weights.keep(holders, step, Path(self._instructions.store)))
            if is_first:
                self._log(weights.state_of_other_models(parameters, list(self._called)))

    def _backward(
        self, run: Function, outputs: Sequence[Any], gradients: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if torch_private.is_in_backward() or not kwargs.get("accumulate_grad"):
            return run(outputs, gradients, *args, **kwargs)
        self._begin_pass(None)
        self._attempt(self._check_load_came_first, outputs)
        factor = self._instructions.loss_factors.get(self._begun_step, 1.0)
        if self._instructions.factor_ranks and own_rank() not in self._instructions.factor_ranks:
            factor = 1.0
        if factor != 1 and all(gradient is not None and gradient.numel() == 1 for gradient in gradients):
            gradients = tuple(gradient * factor for gradient in gradients)
        self._batches.backwards += 1
        self._batches.is_accumulating = True
        try:
            return run(outputs, gradients, *args, **kwargs)
        finally:
            self._batches.is_accumulating = False

    def _scale(self, scale: Function, scaler: Any, outputs: Any) -> Any:
        wanted = self._instructions.loss_scales.get(self._begun_step)
        if wanted is not None and scaler.is_enabled():
            scaler.load_state_dict(scaler.state_dict() | {"scale": wanted})
        return scale(scaler, outputs)

    def _check_load_came_first(self, outputs: Sequence[Any]) -> None:
        first, self._first_node = self._first_node, None
        if first is not None and any(torch_private.sequence_number_of(node) < first for node in graph_nodes(outputs)):
            self._log(LoadedLate())

    def _before_update(self, *_: Any) -> None:
        self._is_in_step = False
        self._loss_watch.switch(False)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._before_update()  # a closure runs its passes inside the update
        if self._begun_step and self._instructions.weights:
            self._attempt(self._load_ahead, optimizer)

    def _other_step(self, step: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._before_update()
        result = step(optimizer, *args, **kwargs)
        self._after_update(optimizer)
        return result

    def _load_ahead(self, optimizer: Any) -> None:
        """Load the next step's weights already, for whatever the script does with them before it calls a module."""
        holders = self._hooks.tell("parameters", [optimizer]).of(tensors_of(optimizer))
        weights.load(holders, self._instructions.weights.get(self._begun_step + 1, {}))
        if self._instructions.clears_gradients:
            for holder in holders:
                if holder.gradient is not None:
                    torch_private.local(holder.gradient).zero_()


def _has_parameters(module: nn.Module) -> bool:
    return next(nn.Module.parameters(module), None) is not None
