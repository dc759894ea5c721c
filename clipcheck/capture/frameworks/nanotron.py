"""nanotron: its clip."""

from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall


def _read(call: WatchedCall) -> ClipRequest:
    """It is given the model's parameters, for which the optimizer may hold fp32 copies or ZeRO's slices."""
    return call.request()._replace(parameters=None)


CLIP = Clip("nanotron.optim.clip_grads", "clip_grad_norm", _read)
