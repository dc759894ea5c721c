"""Trains a tiny language model with d9d's own loop. d9d's models need Triton's kernels, so the layers are torch's."""

import argparse
import tempfile

import torch
from d9d.core.dist_context import DENSE_DOMAIN, DeviceMeshParameters
from d9d.core.types import TensorSpec
from d9d.loop import control
from d9d.loop.auto import AutoDataConfig, AutoDataProvider
from d9d.loop.config import TrainerConfig
from d9d.loop.run import TrainingConfigurator
from d9d.model_state.mapper.adapters import identity_mapper_from_module
from d9d.module.parallelism.api import parallelize_hsdp
from language_model import GLOBAL_BATCH, LENGTH, VOCABULARY, WIDTH, Block, rows
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
for axis in ("replicate", "shard", "pp"):
    parser.add_argument(f"--{axis}", type=int, default=1)
options = parser.parse_args()


class Stage(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if stage.is_current_stage_first else None
        numbers = range(stage.current_stage, 2, stage.num_stages)
        self.blocks = nn.ModuleDict({str(number): Block() for number in numbers})
        self.head = nn.Linear(WIDTH, VOCABULARY) if stage.is_current_stage_last else None

    def reset_parameters(self):
        torch.manual_seed(0)
        for name, weight in self.named_parameters():
            nn.init.normal_(weight, mean=float(name.endswith("norm.weight")), std=0.2)

    def forward(self, inputs, shared):
        hidden = inputs if self.embedding is None else self.embedding(inputs)
        for block in self.blocks.values():
            hidden = block(hidden)
        return hidden if self.head is None else self.head(hidden)

    def stage_transfer_spec(self, pipeline_input, boundary):
        return TensorSpec(shape=(len(pipeline_input), LENGTH, WIDTH), dtype=torch.float32)


class Models(control.ModelProvider):
    def initialize_model_stage(self, context):
        model = Stage(context.stage)
        return control.InitializeModelStageResult(model=model, state_mapper=identity_mapper_from_module(model))

    def parallelize_model_stage(self, context):
        model, mesh = context.model, context.dist_context.mesh_for(DENSE_DOMAIN)
        for layer in (model.embedding, *model.blocks.values(), model.head):
            if layer is not None:
                parallelize_hsdp(layer, mesh["dp_replicate", "dp_cp_shard", "cp_replicate"])


class NextToken(control.TrainTask):
    def build_forward_inputs(self, ctx):
        return control.BuildForwardInputsResult(input=ctx.batch["tokens"], shared=None, state=ctx.batch["labels"])

    def compute_loss(self, ctx):
        loss = nn.functional.cross_entropy(ctx.pipeline_results.flatten(0, 1), ctx.state.flatten())
        return control.ComputeLossResult(loss=loss, loss_weight=(ctx.state >= 0).sum().float())


def collate(samples):
    text = torch.stack(samples)
    return {"tokens": text[:, :-1].contiguous(), "labels": text[:, 1:].contiguous()}


with tempfile.TemporaryDirectory() as folder:
    settings = TrainerConfig(
        run={"name": "tiny"},
        logging={"period_steps": 1, "tracker": {"provider": "null"}},
        determinism={"base_seed": 0},
        gc={"period_steps": "disable"},
        checkpointing={"save_dir": folder, "period_steps": "disable"},
        gradient_clipping={"max_norm": 0.1},
    )
    data = AutoDataConfig(global_batch_size=GLOBAL_BATCH, microbatch_size=2, num_workers=0)
    TrainingConfigurator(
        DeviceMeshParameters(
            pipeline_parallel=options.pp, data_parallel_replicate=options.replicate, data_parallel_shard=options.shard
        ),
        settings,
        task_provider=lambda _: NextToken(),
        model_provider=Models(),
        data_provider=AutoDataProvider(lambda _: list(rows(8)), collate, data),
        optimizer_provider=lambda context: torch.optim.AdamW(context.model.parameters(), lr=1e-2),
        lr_scheduler_provider=lambda context: torch.optim.lr_scheduler.ConstantLR(context.optimizer, 1.0),
    ).configure().train()
