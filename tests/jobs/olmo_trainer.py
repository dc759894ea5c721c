"""Trains a tiny transformer with OLMo-core's Trainer, which begins with a dry run on a mock batch."""

import argparse
import tempfile

import numpy as np
from olmo_core import data, train
from olmo_core.config import DType
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.ddp.block import OLMoDDPTransformerBlockConfig
from olmo_core.nn.moe.v2.shared_experts import SharedExpertsConfig
from olmo_core.nn.transformer import OLMoDDPModelConfig, TransformerBlockType, TransformerConfig, TransformerType
from olmo_core.optim import SkipStepAdamWConfig
from olmo_core.optim.moe_optimizer import OLMoDDPOptimizerConfig
from olmo_core.train.train_module import transformer
from olmo_core.utils import seed_all

VOCABULARY, LENGTH, GLOBAL_BATCH = 128, 16, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wrapper", choices=["fsdp", "own-optimizer"])
options = parser.parse_args()


def train_module():
    model = TransformerConfig.llama_like(d_model=64, vocab_size=VOCABULARY, n_layers=2, n_heads=4)
    sizes = {"rank_microbatch_size": 2 * LENGTH, "max_sequence_length": LENGTH}
    if options.wrapper == "own-optimizer":
        block = OLMoDDPTransformerBlockConfig(
            name=TransformerBlockType.moe_fused_v2,
            sequence_mixer=model.block.sequence_mixer,
            layer_norm=model.block.layer_norm,
            shared_experts=SharedExpertsConfig(64, hidden_size=96, num_experts=1, bias=False, dtype=DType.float32),
        )
        fields = model.as_dict(recurse=False) | {"name": TransformerType.moe_fused_v2, "block": block}
        return transformer.OLMoDDPTrainModuleConfig(
            optim=OLMoDDPOptimizerConfig(lr=1e-3, max_grad_norm=0.1),
            dp_config=transformer.TransformerDataParallelConfig(DataParallelType.ddp),
            **sizes,
        ).build(OLMoDDPModelConfig(**fields).build(init_device="meta"))
    return transformer.TransformerTrainModuleConfig(
        optim=SkipStepAdamWConfig(lr=1e-3),
        max_grad_norm=0.1,
        dp_config=transformer.TransformerDataParallelConfig(DataParallelType.fsdp, DType.bfloat16, DType.float32),
        **sizes,
    ).build(model.build(init_device="meta"))


train.prepare_training_environment()
seed_all(0)
with tempfile.TemporaryDirectory() as folder:
    module = train_module()
    np.random.default_rng(0).integers(2, VOCABULARY, 20 * GLOBAL_BATCH * LENGTH, np.uint16).tofile("tokens.npy")
    tokenizer = data.TokenizerConfig(vocab_size=VOCABULARY, eos_token_id=0, pad_token_id=1)
    dataset = data.NumpyFSLDatasetConfig(
        paths=["tokens.npy"], tokenizer=tokenizer, sequence_length=LENGTH, dtype="uint16", work_dir="olmo-work"
    ).build()
    loader = data.NumpyDataLoaderConfig(global_batch_size=GLOBAL_BATCH * LENGTH, seed=0)
    settings = train.TrainerConfig(save_folder=folder, no_checkpoints=True, no_evals=True)
    settings.build(module, loader.build(dataset, dp_process_group=module.dp_process_group)).fit()
train.teardown_training_environment()
