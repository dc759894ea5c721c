"""Keeps this rank's part of the job as it was, and loads gradients for each call of the clip."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clipcheck.auditing.clip_state import SavedState
from clipcheck.auditing.saved import SavedTensor, save
from clipcheck.capture.chunks import Elements, Workspace, copy_in_chunks
from clipcheck.capture.given_params import LocalParam


class LocalModel:
    """This rank's parameters, by their names in the whole model, with copies of their weights and gradients."""

    def __init__(self, params: Mapping[str, LocalParam], tensors: Sequence[Tensor], stateful: Iterable[object]) -> None:
        """`tensors` are what the clip is given, and `stateful` the objects through which a call may leave a trace."""
        self.params = params
        self._tensors = {tensor: tensor.grad for tensor in tensors}
        self._state = SavedState(stateful, [*tensors, *(grad for grad in self._tensors.values() if grad is not None)])
        weights = {param.tensor_name: param.parameter for param in params.values()}
        grads = {param.tensor_name: param.grad for param in params.values() if param.grad is not None}
        saved = save([*weights.values(), *grads.values()])
        self._weights: dict[str, SavedTensor] = dict(zip(weights, saved, strict=False))
        self._grads: dict[str, SavedTensor] = dict(zip(grads, saved[len(weights) :], strict=True))
        self._stand_ins: Mapping[str, Tensor] = {}
        self._loss_scales: Mapping[str, float] = {}
        self._given: dict[str, Elements] = {}
        self._workspaces: dict[torch.device, Workspace] = {}
        self._loaded: float | None = 1.0
        """The scale of the gradients that are in place, or None if anything may have been written."""
        self._weights_are_intact = True

    def set_loss_scales(self, scales: Mapping[str, float]) -> None:
        """Say which loss scale each gradient carries. They are read without it, and loaded with it."""
        self._loss_scales = scales
        self.load()
        self._given = {
            name: param.elements(param.within(param.grad), param.part, scales[name])
            for name, param in self.params.items()
            if param.grad is not None
        }

    @property
    def loss_scale(self) -> float:
        """The loss scale that some of the gradients carry, or 1."""
        return next((self._loss_scales[name] for name in self._given if self._loss_scales[name] != 1), 1.0)

    def use_stand_ins(self, stand_ins: Mapping[str, Tensor]) -> None:
        """From now on, load these in the place of the job's gradients."""
        self._stand_ins, self._loaded = stand_ins, None

    def workspace(self, device: torch.device) -> Workspace:
        """Return the buffers for a device."""
        if device not in self._workspaces:
            self._workspaces[device] = Workspace(device)
        return self._workspaces[device]

    def hand_over(self) -> list[Tensor]:
        """Return the parameters for a call of the clip, which may write anything."""
        self._loaded, self._weights_are_intact = None, False
        return list(self._tensors)

    def restore_weights(self) -> list[str]:
        """Put back every weight, and return this rank's names for those that no longer had their bits."""
        changed = []
        for name, weight in self._weights.items():
            is_intact = weight.is_intact()
            if not is_intact:
                changed.append(name)
            if weight.reattach() or not is_intact:
                weight.write_back()
        self._weights_are_intact = True
        return changed

    def load(self, scale: float = 1.0) -> None:
        """Put back every weight and attribute, and every gradient times `scale`."""
        if self._loaded == scale:
            return
        self._loaded = None
        self._state.restore()
        if not self._weights_are_intact:
            self.restore_weights()
        for grad in self._grads.values():
            grad.reattach()
            if scale == 0 or self._stand_ins:
                grad.memory.zero_()
            else:
                grad.write_back()
        for tensor, given in self._tensors.items():
            _attach(tensor, given)
        if scale != 0:
            for name, values in self._stand_ins.items():
                copy_in_chunks(values, self._memory(name), self.params[name].device)
        if scale not in (0, 1):
            for grad in self._grads.values():
                grad.memory.mul_(scale)
        self._loaded = scale

    def close(self) -> None:
        """Put everything back, and free the copies and buffers now: a traceback or a cycle may keep this object."""
        if self._stand_ins:
            self.use_stand_ins({})
        self.load()
        for held in (self._weights, self._grads, self._workspaces):
            held.clear()

    def set_element(self, name: str, position: int, value: float) -> None:
        """Write one element of a gradient that is loaded."""
        self._loaded = None
        memory = self._memory(name)
        scaled = torch.tensor(value * self._loss_scales[name], dtype=torch.float64, device="cpu").to(memory.dtype)
        memory[tuple(map(int, np.unravel_index(position, memory.shape)))] = scaled.item()

    def loaded(self, name: str) -> Elements:
        """Return the elements of a gradient that `load` has put in place."""
        return self._given[name]

    def given(self, name: str, scale: float) -> Elements:
        """Return the elements that `load(scale)` gives a gradient, whatever has become of it since."""
        param, loaded = self.params[name], self._given[name]
        source = self._stand_ins.get(name, param.within(self._grads[param.tensor_name].copy))
        return replace(loaded, tensor=source, scale=scale * loaded.scale)

    def _memory(self, name: str) -> Tensor:
        param = self.params[name]
        return param.within(self._grads[param.tensor_name].memory)


def _attach(parameter: Tensor, grad: Tensor | None) -> None:
    if parameter.grad is grad:
        return
    if grad is None or getattr(parameter, "grad_dtype", parameter.dtype) in (None, grad.dtype):
        parameter.grad = grad
        return
    # FSDP1 can keep a gradient in fewer bits than its weight, which torch allows only by way of `data`.
    values = grad.data
    grad.data = torch.empty_like(parameter)
    parameter.grad = grad
    grad.data = values
