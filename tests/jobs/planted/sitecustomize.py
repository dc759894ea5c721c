"""Plants the bug that PLANTED names in an installed framework's job, whose own code stays as it is released."""

import os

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

    def cut(self, output_tensor, input_tensor, group, op, async_op=False):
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


PLANTED = {
    "never-summed": ("torch.nn.parallel.distributed", never_summed),
    "shards-not-summed": ("torch.distributed.fsdp._fully_shard._fsdp_collectives", shards_not_summed),
    "divided-twice": ("torch", divided_twice),
    "lora-negated": ("torch.nn.parallel.distributed", lora_negated),
}
if "RANK" in os.environ:
    after_import(*PLANTED[os.environ["PLANTED"]])
