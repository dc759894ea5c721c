"""Plants the bug that PLANTED names in an installed framework's job, whose own code stays as it is released."""

import functools
import os
import types

from clipcheck.core.importing import after_import


def never_summed(module):
    """DDP's all-reduce is left out."""
    import torch

    def keep(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def init(self, *args, **kwargs):
        real(self, *args, **kwargs)
        self.register_comm_hook(None, keep)

    real, module.DistributedDataParallel.__init__ = module.DistributedDataParallel.__init__, init


def shards_not_summed(module):
    """FSDP2's reduce-scatter only cuts out the rank's own part."""

    def cut(self, output_tensor, input_tensor, group, *args, **kwargs):
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])

    module.DefaultReduceScatter.__call__ = cut


def divided_twice(module):
    """The loss is divided by the number of ranks once more."""
    backward = module.Tensor.backward
    module.Tensor.backward = lambda loss, **options: backward(loss / int(os.environ["WORLD_SIZE"]), **options)


def lora_negated(module):
    """The gradient of one LoRA matrix has the wrong sign. It is zero in the first step."""

    def init(self, model, *args, **kwargs):
        real(self, model, *args, **kwargs)
        next(weight for name, weight in model.named_parameters() if "v_proj.lora_A" in name).register_hook(lambda g: -g)

    real, module.DistributedDataParallel.__init__ = module.DistributedDataParallel.__init__, init


def not_cleared(module):
    """`zero_grad` does nothing."""
    module.Optimizer.zero_grad = lambda *args, **kwargs: None


def stage_norm(module):
    """torchtitan's clip is not told of the pipeline."""
    clip = module.clip_grad_norm_
    module.clip_grad_norm_ = functools.wraps(clip)(lambda *args, **kwargs: clip(*args, **kwargs | {"pp_mesh": None}))


def norms_averaged(module):
    """DeepSpeed's clip takes no parameter for an expert, and so averages the ranks' norms, as releases once did."""
    module.is_moe_param = lambda parameter: False


def d9d_not_summed(module):
    """d9d's buckets skip their all-reduce."""
    module.dist = types.SimpleNamespace(**vars(module.dist) | {"all_reduce": lambda *args, **kwargs: None})


def tables_not_divided(module):
    """torchrec sums the tables' gradients over the ranks, where DDP averages the others."""
    module.set_gradient_division(False)


def olmo_shard_norm(module):
    """OLMo-core's optimizer never adds up the norms of its shards."""
    module.OLMoDDPOptimizer._reduce_norm = lambda self, norm, group: norm


PLANTED = {
    "not-cleared": ("torch.optim.optimizer", not_cleared),
    "stage-norm": ("torchtitan.distributed.utils", stage_norm),
    "norms-averaged": ("deepspeed.runtime.utils", norms_averaged),
    "d9d-not-summed": ("d9d.internals.grad_sync.bucket", d9d_not_summed),
    "tables-not-divided": ("torchrec.distributed.comm_ops", tables_not_divided),
    "olmo-shard-norm": ("olmo_core.optim.moe_optimizer", olmo_shard_norm),
    "never-summed": ("torch.nn.parallel.distributed", never_summed),
    "shards-not-summed": ("torch.distributed.fsdp._fully_shard._fsdp_collectives", shards_not_summed),
    "divided-twice": ("torch", divided_twice),
    "lora-negated": ("torch.nn.parallel.distributed", lora_negated),
}
if "RANK" in os.environ:
    after_import(*PLANTED[os.environ["PLANTED"]])
