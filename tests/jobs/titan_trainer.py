"""Trains torchtitan's llama3 debug model with torchtitan's own trainer, on the CPU.

Start it with torchrun, on one rank too. Flags that it does not know go to torchtitan, for example
`--parallelism.tensor_parallel_degree 2`. `stand_in_for_cuda` holds everything that stands in for CUDA.

torchtitan draws other initial weights on each layout. `--same-weights` replaces them.
Pipeline parallelism fails on torch 2.13, whose schedules do not take the trainer's ready-made microbatches.
"""

import argparse
import functools
import sys
import tempfile
import types
import zlib
from dataclasses import dataclass
from unittest.mock import Mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torchtitan.tools import utils

VOCABULARY, LENGTH, GLOBAL_BATCH = 2048, 16, 4
BUGS = {"blocks-averaged": "the transformer blocks keep FSDP's default divide factor, though the loss is a global mean"}


class NoGpu:
    """Answers the calls that torchtitan makes to `torch.cuda`."""

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_device_name(self, device):
        return "CPU"

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=2**30)

    def memory_stats(self, device):
        return {}

    def do_nothing(self, *args):
        pass

    set_device = synchronize = empty_cache = reset_peak_memory_stats = do_nothing


def stand_in_for_cuda():
    """Replace the device module, and the Triton kernels for experts, which a dense model imports and never calls."""
    utils.device_type, utils.device_module = "cpu", NoGpu()
    utils.get_local_device = lambda: torch.device("cpu")
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = Mock()


stand_in_for_cuda()  # torchtitan's modules read the device as they are imported

from torchtitan import train  # noqa: E402
from torchtitan.components.dataloader import BaseDataLoader  # noqa: E402
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss  # noqa: E402
from torchtitan.components.optimizer import default_adamw  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3 import model_registry, parallelize_llama  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402


class RandomText(BaseDataLoader):
    """Gives each data-parallel rank its rows of a global batch that is the same on every layout."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        seed: int = 0

    def __init__(self, config, *, dp_world_size, dp_rank, seq_len, local_batch_size, **unused):
        self.generator = torch.Generator().manual_seed(config.seed)
        self.rank, self.ranks, self.length, self.rows = dp_rank, dp_world_size, seq_len, local_batch_size

    def __iter__(self):
        while True:
            whole = torch.randint(VOCABULARY, (GLOBAL_BATCH, self.length + 1), generator=self.generator)
            for text in whole.chunk(self.ranks)[self.rank].split(self.rows):
                tokens, labels = text[:, :-1].clone(), text[:, 1:].clone()
                yield {"input": tokens, "positions": torch.arange(self.length).repeat(len(text), 1)}, labels

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class NumberTokenizer(BaseTokenizer):
    """Reads text as token ids between spaces. The trainer needs a tokenizer, and the package holds none."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **unused):
        super().__init__()

    def encode(self, text, **unused):
        return [int(word) for word in text.split()]

    def decode(self, tokens, **unused):
        return " ".join(map(str, tokens))

    def get_vocab_size(self):
        return VOCABULARY


def parallelize(model, *, bug, **settings):
    model = parallelize_llama(model, **settings)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo lacks NCCL's PREMUL_SUM
    if bug == "blocks-averaged":
        for block in model.layers.values():
            block.set_gradient_divide_factor(None)
    return model


@torch.no_grad()
def load_same_weights(optimizers, model_parts, parallel_dims, *, seed):
    """Draw each matrix whole, from a seed that depends only on its name, and keep this rank's part."""
    for part in model_parts:
        for name, weight in part.named_parameters():
            if weight.ndim > 1:
                generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
                whole = 0.02 * torch.randn(weight.shape, generator=generator)
                weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))


def debug_model(options, folder):
    """Return the trainer's configuration, which torchtitan's flags then override."""
    spec = model_registry("debugmodel")
    for layer in spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # FlexAttention has no CPU backward
    spec.parallelize_fn = functools.partial(parallelize, bug=options.bug)
    if options.same_weights:
        spec.post_optimizer_build_fn = functools.partial(load_same_weights, seed=options.seed)
    config = Trainer.Config(
        model_spec=spec,
        dump_folder=folder,
        hf_assets_path=folder,
        tokenizer=NumberTokenizer.Config(),
        dataloader=RandomText.Config(seed=options.seed),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)),
        optimizer=default_adamw(lr=8e-4),
    )
    config.training.steps = options.steps
    config.training.seq_len = LENGTH
    config.training.global_batch_size = GLOBAL_BATCH
    config.training.local_batch_size = 2
    config.training.max_norm = options.max_norm
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    config.parallelism.spmd_backend = "partial_dtensor"
    config.lr_scheduler.warmup_steps = 1
    config.metrics.log_freq = 1
    config.metrics.disable_color_printing = True
    config.debug.seed = options.seed
    config.debug.enable_structured_logging = False
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--same-weights", action="store_true")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-norm", type=float, default=0.1)
    parser.add_argument("--bug", choices=BUGS, help="; ".join(f"{name}: {text}" for name, text in BUGS.items()))
    options, flags = parser.parse_known_args()

    if not hasattr(torch.distributed, "set_timeout"):  # the trainer calls it by a name that torch 2.13 lacks
        torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout
    with tempfile.TemporaryDirectory() as folder:
        registry = sys.modules["debug_job"] = types.ModuleType("debug_job")
        registry.debug_model = functools.partial(debug_model, options, folder)
        sys.argv[1:] = ["--module", "debug_job", "--config", "debug_model", *flags]
        train.main()


if __name__ == "__main__":
    main()
