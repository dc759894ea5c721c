"""Puts the recorder's hooks into torch and the frameworks. The recorder itself is loaded when one first fires."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from clipcheck import torch_private
from clipcheck.capture import frameworks
from clipcheck.capture.clips import Clip, WatchedCall
from clipcheck.capture.frameworks import olmo_core, pytorch
from clipcheck.core.importing import after_import
from clipcheck.core.recording_format import REFUSED_FILE, Settings
from clipcheck.core.wrapping import Function, wrap, wrap_on_import
from clipcheck.recording.rank.cuda_graphs import GraphWatcher, is_capturing
from clipcheck.recording.rank.parking import park
from clipcheck.recording.rank.writing import RankWriter

if TYPE_CHECKING:
    from clipcheck.recording.rank.recorder import Recorder

_SCALER_METHODS = ("scale", "unscale_", "get_scale", "update")


class Hooks:
    """Passes each event of the job on to the recorder, and keeps any error of the recorder's from the job."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._notes: list[str] = []
        self._module_hooks: list[Any] = []
        self._looks_for_named_clip = bool(settings.named_clip)
        self._has_run_backward = False
        self.tell: Function = torch_private.never_compiled(self._tell_recorder)
        """Calls a method of the recorder by its name, and returns None once the recorder has given up."""
        self._graphs = GraphWatcher(self.tell)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._writer = RankWriter(self._folder)
        self._recorder: Recorder | None = None
        self._has_failed = False

    def install(self) -> None:
        """Hook into torch, which has just been imported, and into the other modules as they come."""
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        self._watch_modules(True)
        register_optimizer_step_pre_hook(lambda *given: self.tell("before_update", *given))
        register_optimizer_step_post_hook(torch_private.never_compiled(self._after_update))
        torch_private.wrap_backward(self._backward)
        wrap(torch, "Tensor.register_hook", self._register_hook)
        for clip in frameworks.CLIPS:
            wrap_on_import(clip.module, clip.name, functools.partial(self._clip, clip))
        wrap_on_import(*pytorch.NORM_FUNCTION, self._norm)
        wrap_on_import(*pytorch.CLIP_BY_VALUE, self._clip_by_value)
        wrap_on_import(*olmo_core.UPDATE, self._other_update)
        self._graphs.install()
        for (module, scaler), method in itertools.product(pytorch.SCALERS, _SCALER_METHODS):
            wrap_on_import(module, f"{scaler}.{method}", functools.partial(self._scaler, method))
        if self._settings.named_clip:
            after_import(self._settings.named_clip.rpartition(":")[0], self._wrap_named_clip)

    def say(self, note: str) -> None:
        """Have the report say something. It is written with the next update, by when the process knows its rank."""
        if note not in self._notes:
            self._notes.append(note)

    def _tell_recorder(self, event: str, *details: Any) -> Any:
        if self._has_failed:
            return None
        if is_capturing():
            self._graphs.note(event, details)
            return None
        try:
            if self._recorder is None:
                from clipcheck.recording.rank.recorder import Recorder

                self._recorder = Recorder(self._settings, self._writer, self._watch_modules, self.tell)
            return getattr(self._recorder, event)(*details)
        except Exception:
            self._has_failed = True
            self._watch_modules(False)
            self._writer.give_up(traceback.format_exc())
            if self._recorder is not None:
                self._recorder.stand_aside()
            if self._settings.steps is not None:  # nothing would stop the job any more
                park(self._writer)
            return None

    def _watch_modules(self, is_wanted: bool) -> None:
        """Global module hooks slow every call of a module, so they are there only in the steps that need them."""
        if is_wanted and not self._module_hooks:
            self._module_hooks = [
                register_module_forward_pre_hook(self._before_module),
                register_module_forward_hook(self._after_module, with_kwargs=True, always_call=True),
            ]
        while self._module_hooks and not is_wanted:
            self._module_hooks.pop().remove()

    def _before_module(self, module: Any, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self.tell("before_module", module, args)

    def _after_module(self, module: Any, args: Any, *rest: Any) -> None:
        if not torch.compiler.is_compiling():
            self.tell("after_module", module, args, rest[0] if len(rest) > 1 else {})  # after an error there are none

    def _backward(self, run: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._looks_for_named_clip:
            self._find_named_clip()
        self._has_run_backward = True
        accumulates = kwargs.get("accumulate_grad", False)
        self.tell("before_backward", outputs, accumulates)
        try:
            results = run(outputs, *args, **kwargs)
            _, _, creates_graph, inputs = args[:4] if len(args) > 3 and not accumulates else (None, None, True, ())
            return results if creates_graph else self.tell("take_asked", inputs, results) or results
        finally:
            self.tell("after_backward", accumulates)

    def _register_hook(self, register: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if not caller.startswith(("torch.", "clipcheck.")):
                self.tell("note_own_hook")
        return register(tensor, *args, **kwargs)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if self._looks_for_named_clip and self._has_run_backward:
            self._find_named_clip()
            if self._looks_for_named_clip:
                self._refuse_named_clip()
        self.tell("after_update", optimizer, self._notes)

    def _other_update(self, update: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An optimizer that is not torch's runs none of torch's hooks."""
        self.tell("before_update", optimizer, (), {})
        result = update(optimizer, *args, **kwargs)
        self._after_update(optimizer)
        return result

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling() or self._has_failed:
            return False
        return self._recorder is None or self._recorder.is_watching

    def _clip(self, clip: Clip, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching():
            return function(*args, **kwargs)
        call = WatchedCall(function, args, kwargs)
        self.tell("before_clip", clip, call)
        try:
            result = function(*call.args, **call.kwargs)
        except BaseException:
            self.tell("after_clip", None, True)
            raise
        self.tell("after_clip", result, False)
        return result

    def _norm(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching():
            self.tell("note_norm_type", args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0))
        return function(*args, **kwargs)

    def _clip_by_value(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching():
            self.tell("before_clip_by_value", args[1] if len(args) > 1 else kwargs.get("clip_value"))
        return function(*args, **kwargs)

    def _scaler(self, method: str, function: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(scaler, *args, **kwargs)
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            self.tell("after_scaler", method, scaler, next(iter([*args, *kwargs.values()]), None))
        return result

    def _wrap_named_clip(self, module: ModuleType) -> None:
        where, _, name = self._settings.named_clip.rpartition(":")
        if wrap(module, name, functools.partial(self._clip, Clip(where, name))):
            self._looks_for_named_clip = False

    def _find_named_clip(self) -> None:
        """The script itself is never imported, and a module may be named by its file, so those are looked for."""
        where = self._settings.named_clip.rpartition(":")[0]
        for module in list(sys.modules.values()):
            namespace = vars(module) if inspect.ismodule(module) else {}
            file = Path(namespace.get("__file__") or "")
            is_script = namespace.get("__name__") in ("__main__", "__mp_main__")
            names = ("__main__", file.stem, getattr(namespace.get("__spec__"), "name", None))
            is_file = where.endswith(".py") and file.name == Path(where).name and file.resolve() == Path(where)
            if is_file or (is_script and where in names):
                self._wrap_named_clip(module)
            if not self._looks_for_named_clip:
                return

    def _refuse_named_clip(self) -> None:
        """A job that is to run to its end goes on, and the command fails afterwards."""
        self._looks_for_named_clip = False
        where, _, name = self._settings.named_clip.rpartition(":")
        message = f"--clip: by its first update, the job had loaded no {where} that defines {name}. Check the name."
        with contextlib.suppress(OSError):
            (self._folder / REFUSED_FILE).write_text(message, encoding="utf-8")
        if self._settings.steps is not None:
            park(self._writer)
