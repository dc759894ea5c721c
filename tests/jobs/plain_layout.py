"""Spreads the model of plain.py over the ranks."""

import math
import zlib

import torch
import torch.distributed as dist
from plain_model import DIM, MLP, Model, MoE, local
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

DATA_AXES = ("ddp", "dp")
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
DTYPES = {"fp64": torch.float64, "bf16": torch.bfloat16, "master": torch.bfloat16}


def axis_sizes(args):
    """Return the mesh's shape. `dp` is the data axis along which FSDP or expert parallelism splits weights."""
    return {
        "pp": args.pp,
        "ddp": args.ddp,
        "dp": max(args.fsdp, args.fsdp1, args.ep, args.ep_plain),
        "tp": max(args.tp, args.plain_tp),
    }


class Ranks:
    """This rank's place in the mesh. One device has no mesh and no process group."""

    def __init__(self, args):
        self.sizes = axis_sizes(args)
        self.world = math.prod(self.sizes.values())
        self.mesh, self.rank = None, 0
        if self.world > 1:
            dist.init_process_group("gloo")
            self.mesh = init_device_mesh("cpu", tuple(self.sizes.values()), mesh_dim_names=tuple(self.sizes))
            self.rank = dist.get_rank()
        self.data_size = self.sizes["ddp"] * self.sizes["dp"]
        self.data_rank = self.index("ddp") * self.sizes["dp"] + self.index("dp")

    def index(self, axis):
        return 0 if self.mesh is None else self.mesh.get_local_rank(axis)

    def reduce(self, tensor, axes, op=dist.ReduceOp.SUM):
        """All-reduce in place along each of the axes."""
        for axis in axes:
            if self.sizes[axis] > 1:
                dist.all_reduce(tensor, op, group=self.mesh.get_group(axis))
        return tensor


def named_parameters(model):
    """Return the parameters under the names that they have without wrappers."""
    return {".".join(x for x in name.split(".") if x not in WRAPPERS): p for name, p in model.named_parameters()}


def split_axes(parameter):
    """Return the axes along which ranks hold different parts of the parameter."""
    axes = getattr(parameter, "split_along", ())
    if isinstance(parameter, DTensor):
        placements = zip(parameter.device_mesh.mesh_dim_names, parameter.placements, strict=True)
        axes += tuple(axis for axis, placement in placements if not placement.is_replicate())
    return axes


def keep_stage(model, ranks):
    """Deal the embedding, the two layers and the head out to the stages."""
    mine = [part * ranks.sizes["pp"] // 4 == ranks.index("pp") for part in range(4)]
    if not mine[0]:
        model.embed = None
    for i in range(2):
        if not mine[1 + i]:
            del model.layers[str(i)]
    if not mine[3]:
        model.norm = model.head = None


def apply_tp(model, mesh, args):
    plan = {}
    if model.embed is not None:
        plan["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
    for i in model.layers:
        for part, columns, row in [("attention", ["q", "k", "v"], "out"), ("mlp", ["gate", "up"], "down")]:
            prefix = f"layers.{i}.{part}"
            plan[f"{prefix}_norm"] = SequenceParallel(use_local_output=True)
            plan[prefix] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
            plan |= {f"{prefix}.{column}": ColwiseParallel() for column in columns}
            plan[f"{prefix}.{row}"] = RowwiseParallel(output_layouts=Shard(1))
    if model.head is not None:
        plan["norm"] = SequenceParallel(use_local_output=True)
        plan["head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    if "norm-not-in-plan" in args.bug:
        plan.pop("layers.1.mlp_norm", None)
    parallelize_module(model, mesh, plan)
    if args.tied:
        model.head.weight = model.embed.weight


def my_slice(weight, dim, mesh):
    part = weight.detach().chunk(mesh.size(), dim)[mesh.get_local_rank()]
    return nn.Parameter(part.clone(memory_format=torch.contiguous_format))


def split_mlps_and_experts(model, ranks, args):
    """Return the axis of each parameter that is now a plain tensor holding one slice."""
    sliced = {}
    for name, module in model.named_modules():
        if isinstance(module, MLP) and args.plain_tp > 1:
            module.group = ranks.mesh.get_group("tp")
            module.sums_input = not ("input-not-summed" in args.bug and name == "layers.1.mlp")
            for part, dim in [("gate", 0), ("up", 0), ("down", 1)]:
                linear = module.get_submodule(part)
                linear.weight = my_slice(linear.weight, dim, ranks.mesh["tp"])
                sliced[f"{name}.{part}.weight"] = "tp"
        if isinstance(module, MoE) and args.ep > 1:
            module.group = ranks.mesh.get_group("dp")
            module.experts = nn.Parameter(distribute_tensor(module.experts.detach(), ranks.mesh["dp"], [Shard(0)]))
        if isinstance(module, MoE) and args.ep_plain > 1:
            module.group = ranks.mesh.get_group("dp")
            module.experts = my_slice(module.experts, 0, ranks.mesh["dp"])
            sliced[f"{name}.experts"] = "dp"
    return sliced


def split_experts(model):
    return [module.experts for module in model.modules() if isinstance(module, MoE) and module.group is not None]


def apply_fsdp2(model, ranks, args):
    mesh = ranks.mesh[DATA_AXES if args.ddp > 1 else "dp"]
    policy = MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if args.precision == "mixed" else ()))
    for module in [*model.layers.values(), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=set(split_experts(model)))


def apply_fsdp1(model, ranks, args):
    hybrid = args.ddp > 1
    model = FullyShardedDataParallel(
        model,
        process_group=(ranks.mesh.get_group("dp"), ranks.mesh.get_group("ddp")) if hybrid else None,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if hybrid else ShardingStrategy.FULL_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({type(layer) for layer in model.layers.values()}),
        mixed_precision=MixedPrecision(torch.bfloat16, torch.float32) if args.precision == "mixed" else None,
        device_id=torch.device("cpu"),
        use_orig_params=args.orig_params,
    )
    for parameter in model.parameters():
        parameter.split_along = ("dp",)
    return model


def mark_slices(model, sliced):
    for name, parameter in named_parameters(model).items():
        if name in sliced:
            parameter.split_along = (sliced[name],)


@torch.no_grad()
def draw_local_weights(model, ranks, seed):
    """Let each rank draw its own part, so that replicas agree and layouts do not."""
    for name, parameter in named_parameters(model).items():
        if parameter.ndim == 1:
            parameter.fill_(1)
        else:
            key = seed, ranks.world, name, [ranks.index(axis) for axis in split_axes(parameter)]
            generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
            local(parameter).normal_(std=0.5 * DIM**-0.5, generator=generator)


def averages_by_hand(args):
    """Say whether data-parallel gradients are left to the script, because neither DDP nor FSDP wraps the model."""
    return max(args.fsdp, args.fsdp1) == 1 and max(args.tp, args.pp, args.ep, args.ep_plain) > 1


def build(args, ranks):
    """Return this rank's part of the model, in its wrappers."""
    torch.manual_seed(args.seed)
    with torch.device("meta" if args.meta_init else "cpu"):
        model = Model(args).to(DTYPES.get(args.precision, torch.float32))
    keep_stage(model, ranks)
    if args.tp > 1:
        apply_tp(model, ranks.mesh["tp"], args)
    sliced = split_mlps_and_experts(model, ranks, args)

    compile_layers = args.compile and max(args.fsdp, args.fsdp1, args.pp) > 1
    fullgraph = not args.moe and args.plain_tp == 1
    for name, layer in list(model.layers.items()):
        if args.checkpoint:
            layer = checkpoint_wrapper(layer)
        if compile_layers:
            layer = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)
        model.layers[name] = layer
    if args.fsdp > 1:
        apply_fsdp2(model, ranks, args)
    if args.meta_init:
        model.to_empty(device="cpu")
    mark_slices(model, sliced)
    if args.meta_init:
        draw_local_weights(model, ranks, args.seed)

    if args.compile and not compile_layers:
        model = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    if args.fsdp1 > 1:
        return apply_fsdp1(model, ranks, args)
    if args.ddp > 1 and args.fsdp == 1 and not averages_by_hand(args):
        return DistributedDataParallel(model, process_group=ranks.mesh.get_group("ddp"))
    return model
