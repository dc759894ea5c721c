"""transformers: the clip of its Trainer."""

from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall, read_as_l2


def _read(call: WatchedCall) -> ClipRequest:
    return read_as_l2(call)._replace(max_norm=call.values["self"].args.max_grad_norm)


CLIP = Clip("transformers.trainer", "Trainer._clip_grad_norm", _read)
