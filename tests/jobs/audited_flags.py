"""Audits a framework's adapter on a job with a flag that the framework reads, and then without it. Start two ranks.

Each audit prints one line: the job's state, the status, and the kinds of the causes.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import clipcheck
from tests.subjects.audited import summary


def show(state, model, clip, **options):
    result = clipcheck.audit(model, clip, max_norm=1.0, **options)
    if dist.get_rank() == 0:
        print("audit:", state, result.status, *summary(result)[2], flush=True)


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 3.0 + dist.get_rank())
    return model


def megatron_layer(is_expert, **sizes):
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear

    parallel_state.initialize_model_parallel(**sizes)
    config = ModelParallelConfig(use_cpu_initialization=True, **sizes)
    return ColumnParallelLinear(2, 2, config=config, init_method=nn.init.ones_, bias=False, is_expert=is_expert).cuda()


def megatron_tp():
    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
    model = with_gradients(megatron_layer(False, tensor_model_parallel_size=2))
    facts = {"weight": clipcheck.Facts(split_over=mesh)}
    show("flagged", model, "megatron", facts=facts)
    del model.weight.tensor_model_parallel
    show("unflagged", model, "megatron", facts=facts)


def megatron_ep():
    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("ep",))
    model = with_gradients(megatron_layer(True, expert_model_parallel_size=2))
    facts = {"weight": clipcheck.Facts(split_over=mesh, expert=True)}
    show("flagged", model, "megatron", facts=facts)
    del model.weight.allreduce
    show("unflagged", model, "megatron", facts=facts)


def megatron_tied():
    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("pp",))
    model = nn.Linear(2, 2, bias=False).cuda()
    model.weight.grad = torch.ones(2, 2).cuda()
    options = {"pp_mesh": mesh, "facts": {"weight": clipcheck.Facts(tied=(0, 1))}}
    model.weight.shared = dist.get_rank() == 1
    show("flagged", model, "megatron", **options)
    del model.weight.shared
    show("unflagged", model, "megatron", **options)


def deepspeed():
    from deepspeed.utils import groups

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model, facts = with_gradients(nn.Linear(2, 2, bias=False)), {"weight": clipcheck.Facts(split_over=mesh)}
    model.weight.tensor_model_parallel = True
    show("flagged", model, "deepspeed", facts=facts)
    del model.weight.tensor_model_parallel
    show("unflagged", model, "deepspeed", facts=facts)
    assert groups.mpu is None


def automodel():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    model = with_gradients(nn.Linear(2, 2, bias=False))
    facts = {"weight": clipcheck.Facts(split_over=mesh, expert=True)}
    model._nemo_ep_local_expert_params = True
    show("flagged", model, "automodel", facts=facts)
    del model._nemo_ep_local_expert_params
    show("unflagged", model, "automodel", facts=facts)


def veomni():
    from veomni.distributed.parallel_state import init_parallel_state

    init_parallel_state(dp_size=2, dp_shard_size=2, dp_mode="fsdp2", device_type="cpu", extra_parallel_sizes=(2,))
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    model = with_gradients(nn.Linear(2, 2, bias=False))
    facts = {"weight": clipcheck.Facts(split_over=mesh, expert=True)}
    model._extra_parallel_param_groups = {"ep": [model.weight], "non_extra_parallel": []}
    show("flagged", model, "veomni", facts=facts)
    del model._extra_parallel_param_groups
    show("unflagged", model, "veomni", facts=facts)


if __name__ == "__main__":
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    globals()[sys.argv[1]]()
    dist.barrier()  # a rank that exits straight after a collective can abort in gloo's thread
    dist.destroy_process_group()
