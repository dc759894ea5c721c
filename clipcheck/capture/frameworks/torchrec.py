"""torchrec: the clip of its optimizer wrapper."""

from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall


def _read(call: WatchedCall) -> ClipRequest:
    optimizer = call.values["self"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return ClipRequest(parameters, optimizer._max_gradient, optimizer._norm_type)


CLIP = Clip("torchrec.optim.clipping", "GradientClippingOptimizer.clip_grad_norm_", _read)
