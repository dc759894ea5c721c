"""Clip functions and jobs that are written for CUDA and NCCL, as users write them."""

import math
import os
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

from clipcheck.adapters.control import Control
from clipcheck.fixtures.trained.trainer import TorchTrainer
from clipcheck.sim import collectives
from tests.subjects import like_scripts

DEVICE_AT_IMPORT = torch.device("cuda" if torch.cuda.is_available() else "cpu")

ZEROS = {
    "a string": lambda like: torch.zeros(1, device="cuda"),
    "chosen at import": lambda like: torch.tensor([0.0], device=DEVICE_AT_IMPORT),
    "the current index": lambda like: torch.zeros(1, device=torch.cuda.current_device()),
    "the local rank": lambda like: torch.zeros(1).to(f"cuda:{os.environ['LOCAL_RANK']}"),
    "a device object": lambda like: torch.zeros(1).to(torch.device("cuda", int(os.environ["LOCAL_RANK"]))),
    "the method": lambda like: torch.zeros(1).cuda(non_blocking=True),
    "a legacy type": lambda like: torch.cuda.FloatTensor([0.0]),
    "a type name": lambda like: torch.zeros(1).type(like.type()),
    "is_cuda": lambda like: torch.zeros(1).cuda() if like.is_cuda else torch.zeros(1),
    "the device type": lambda like: torch.zeros(1, device="cuda" if like.device.type == "cuda" else "cpu"),
    "the backend": lambda like: torch.zeros(1, device="cuda" if dist.get_backend() == "nccl" else "cpu"),
    "the accelerator": lambda like: torch.zeros(1, device=torch.accelerator.current_accelerator()),
    "pinned memory": lambda like: torch.zeros(1, pin_memory=True).to("cuda", non_blocking=True),
    "a module": lambda like: torch.nn.Linear(1, 1).cuda().to("cuda").bias.detach().zero_(),
    "a default device": lambda like: _under(torch.device("cuda"), lambda: torch.zeros(1)),
    "a side stream": lambda like: _under(torch.cuda.stream(torch.cuda.Stream()), lambda: like.new_zeros(1)),
    "a compiled function": lambda like: torch.compile(lambda x: x.sum()[None] * 0)(like),
    "a coalesced sum": lambda like: _coalesced(like),
    "a backward hook": lambda like: _in_backward(like),
}


def _under(scope, make):
    with scope:
        return make()


def _coalesced(like):
    zeros = [torch.zeros_like(like), torch.zeros_like(like)]
    with distributed_c10d._coalescing_manager(device=like.device):
        for zero in zeros:
            dist.all_reduce(zero)
    return zeros[0]


def _in_backward(like):
    made, weight = [], torch.ones_like(like, requires_grad=True)
    weight.register_hook(lambda grad: made.append(torch.zeros(1, device="cuda")))
    weight.sum().backward()
    return made[0]


def sums_of_ones():
    """For each way to make a zero on the GPU: the sum over ranks of that zero and a one."""
    like, sums = torch.ones(1, device="cuda"), {}
    for way, make in ZEROS.items():
        total = make(like).add_(like)
        dist.all_reduce(total)
        sums[way] = total.item()
    return sums


def check(name):
    """Make one of the checks in like_scripts.py, and return its name."""
    getattr(like_scripts, name)()
    return name


def outcome(expression):
    """The value of an expression, or the first line of its error."""
    rank = dist.get_rank()
    names = {"torch": torch, "dist": dist, "rank": rank, "nan": math.nan, "after": _after, "captured": _captured}
    names |= {"gpu": lambda *values: torch.tensor(values, device="cuda"), "init_device_mesh": init_device_mesh}
    try:
        value = eval(expression, names)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _captured(function, tensor, replays=0):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(tensor)
    for _ in range(replays):
        graph.replay()
    return tensor


def _after(collective, tensor, *args, **kwargs):
    collective(tensor, *args, **kwargs)
    return [each.tolist() for each in tensor] if isinstance(tensor, list) else tensor


def every_collective(device):
    """What this rank gets from each collective that both gloo and NCCL have."""
    rank, size, found = dist.get_rank(), dist.get_world_size(), {}

    def own(count):
        return (torch.arange(count, device=device) * 7 % 5 + rank * rank - 2).float()

    def parts():
        return list(own(2 * size).clone().chunk(size))

    for name in ("SUM", "MAX", "MIN", "PRODUCT"):
        found[name] = _after(dist.all_reduce, own(300), getattr(dist.ReduceOp, name)).tolist()
    found["reduce"] = _after(dist.reduce, own(3), 1).tolist() if rank == 1 else dist.reduce(own(3), 1)
    found["broadcast"] = _after(dist.broadcast, own(3), 2).tolist()
    found["all_gather"] = _after(dist.all_gather, parts(), own(2))
    found["all_gather_into_tensor"] = _after(dist.all_gather_into_tensor, own(2 * size), own(2)).tolist()
    found["reduce_scatter"] = _after(dist.reduce_scatter, own(2), parts()).tolist()
    found["reduce_scatter_tensor"] = _after(dist.reduce_scatter_tensor, own(2), own(2 * size)).tolist()
    found["scatter"] = _after(dist.scatter, own(2), parts() if rank == 1 else None, 1).tolist()
    dist.gather(own(2), gathered := parts() if rank == 2 else None, 2)
    found["gather"] = gathered and torch.cat(gathered).tolist()
    sent, received = list(range(size)), [rank] * size
    found["all_to_all"] = _after(dist.all_to_all_single, own(sum(received)), own(sum(sent)), received, sent).tolist()
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    found["objects"] = objects
    first, second = own(2), own(400)
    ring = [dist.P2POp(dist.isend, own(count), (rank + 1) % size) for count in (2, 400)]
    ring += [dist.P2POp(dist.irecv, buffer, (rank - 1) % size) for buffer in (first, second)]
    for work in reversed(dist.batch_isend_irecv(ring)):
        work.wait()
    found["ring"] = first.tolist(), second.tolist()
    dist.barrier()
    return found


class CrossesTwoGroups(Control):
    """Starts a sum on each of two groups, in an order that depends on the rank, and waits for both."""

    def across_stages(self, power):
        groups = self.context.mesh.get_all_groups()[:: -1 if dist.get_rank() in (1, 2) else 1]
        for work in [dist.all_reduce(power.new_zeros(1), group=group, async_op=True) for group in groups]:
            work.wait()
        return power


class SwallowsAMismatch(Control):
    def across_stages(self, power):
        try:
            dist.all_reduce(power.new_zeros(1 + dist.get_rank()))
        except Exception as error:
            print(error)
        return power


class NeedsTheDriver(Control):
    def across_stages(self, power):
        torch.cuda._lazy_init()
        return power


def _connect_slowly(seconds):
    """From now on, rank 1 takes that long inside torch to make a group, while its peers wait for it."""
    real = distributed_c10d.PrefixStore

    def slow(*args):
        time.sleep(seconds * (dist.get_rank() == 1))
        return real(*args)

    distributed_c10d.PrefixStore = slow


def makes_a_group_slowly(seconds):
    _connect_slowly(seconds)
    return _after(dist.all_reduce, torch.ones(1, device="cuda"), group=dist.new_group()).item()


class InsistsOnPremulSum(TorchTrainer):
    def backward(self, batches):
        with mock.patch.object(collectives, "_REDUCTIONS", mock.MagicMock(wraps=collectives._REDUCTIONS)) as table:
            table.__contains__.return_value = True
            table.__getitem__.return_value = torch.add
            super().backward(batches)
        assert mock.call("PREMUL_SUM") in table.__getitem__.call_args_list
