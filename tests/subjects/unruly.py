"""Functions that misbehave on the L1 norm, and are right on any other."""

import contextlib
import ctypes
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

from clipcheck.runners import blame, introspection
from tests.subjects.right import gathering


def _unruly(misbehave, rank=1):
    def clip(parameters, max_norm, norm_type):
        if norm_type == 1 and rank in (None, dist.get_rank()):
            misbehave()
        return gathering(parameters, max_norm, norm_type)

    return clip


def _raise():
    raise ValueError("no <b>L1</b> | here")


def _spin():
    while True:
        pass


def _flood():
    while True:
        print("x" * 1000)


def _patch():
    torch.nn.utils.get_total_norm = lambda *args: torch.tensor(1.0)


raises = _unruly(_raise)


def _abort(depth=100):
    if depth:
        _abort(depth - 1)
    print("the reason for the crash", file=sys.stderr, flush=True)
    os.abort()


aborts_deep_down = _unruly(_abort)
segfaults = _unruly(lambda: ctypes.string_at(0))
exits = _unruly(lambda: sys.exit(3))
vanishes = _unruly(lambda: os._exit(0))
spins = _unruly(_spin)
holds_the_gil = _unruly(lambda: sum(range(10**13)))
sleeps = _unruly(lambda: time.sleep(1000))
floods = _unruly(_flood)
patches = _unruly(_patch, rank=None)
is_slow = _unruly(lambda: time.sleep(3))
is_chatty = _unruly(lambda: print("x" * 5_000_000))


def _afterwards(misbehave, rank=1):
    def clip(parameters, max_norm, norm_type):
        norm = gathering(parameters, max_norm, norm_type)
        if norm_type == 1 and rank in (None, dist.get_rank()):
            misbehave()
        return norm

    return clip


deadlocks = _afterwards(lambda: dist.all_reduce(torch.ones(1)))
leaves_a_collective = _afterwards(lambda: dist.all_reduce(torch.ones(1), async_op=True))
destroys_the_group = _afterwards(dist.destroy_process_group, rank=None)
changes_the_default_dtype = _afterwards(lambda: torch.set_default_dtype(torch.float16), rank=None)
talks_point_to_point = _afterwards(
    lambda: (dist.send if dist.get_rank() else dist.recv)(torch.ones(1), 1 - dist.get_rank()), rank=None
)


def off_by_1e_5(parameters, max_norm, norm_type):
    return gathering(parameters, max_norm * (1 + 1e-5), norm_type) * (1 + 1e-5)


def returns_nothing(parameters, max_norm, norm_type):
    gathering(parameters, max_norm, norm_type)


def always_raises(parameters, max_norm, norm_type):
    raise TypeError("never works")


def adds_a_sine(parameters, max_norm, norm_type):
    norm = gathering(parameters, max_norm, norm_type)
    return norm + norm.sin() if norm > 20 else norm


def skips_a_world_of_one(parameters, max_norm, norm_type):
    return gathering(parameters, max_norm, norm_type) if dist.get_world_size() > 1 else 0.0


def averages_copies_in_fp32(parameters, max_norm, norm_type):
    norm = torch.tensor(float(gathering(parameters, max_norm, norm_type)), dtype=torch.float32)
    dist.all_reduce(norm)
    return norm / dist.get_world_size()


def is_watched_closely(parameters, max_norm, norm_type):
    """Right. Its stack is read without pause while gloo's threads free tensors, and so enter the interpreter."""
    read, done = introspection.stack_reader(), threading.Event()
    reader = threading.Thread(target=lambda: [read() and None for _ in iter(done.is_set, True)])
    reader.start()
    for _ in range(50):
        [dist.all_reduce(torch.ones(3), async_op=True) for _ in range(8)]
        dist.barrier()
    done.set()
    reader.join()
    return gathering(parameters, max_norm, norm_type)


def wrong_on_dense_gradients(parameters, max_norm, norm_type):
    """Is right on every probe, since a probe has only a few non-zero elements."""
    parameters = list(parameters)
    is_dense = sum(int(p.grad.full_tensor().count_nonzero()) for p in parameters if p.grad is not None) > 50
    return gathering(parameters, max_norm, norm_type) * (1.07 if is_dense else 1)


def skips_vectors_and_scales_weights(parameters, max_norm, norm_type):
    parameters = list(parameters)
    parameters[0].detach().mul_(0.5)
    return gathering([p for p in parameters if p.dim() > 1], max_norm, norm_type)


def _get_one_collective_ahead():
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1), async_op=True)


def _raise_own_process_id(prepare=lambda: None, block=blame.stateless):
    def misbehave():
        with block():
            prepare()
            print("about to raise", flush=True)
            raise ValueError(os.getpid())

    return misbehave


all_raise = _unruly(_raise_own_process_id(block=contextlib.nullcontext), rank=None)
all_raise_statelessly = _unruly(_raise_own_process_id(), rank=None)
one_raises_statelessly = _unruly(_raise_own_process_id())
all_raise_after_a_patch = _unruly(_raise_own_process_id(_patch), rank=None)
all_raise_after_a_gpu_collective = _unruly(
    _raise_own_process_id(lambda: dist.all_reduce(torch.ones(1, device="cuda"))), rank=None
)
all_raise_out_of_step = _unruly(_raise_own_process_id(_get_one_collective_ahead), rank=None)
