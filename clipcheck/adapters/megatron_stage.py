"""Presents one pipeline stage of a job's model as a language model of Megatron's."""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from clipcheck.adapters.megatron_layers import Rebuilder
from clipcheck.api import Job


class MegatronStage(LanguageModule):
    """Holds this rank's part of the model. The base class ties the head to the embedding, as it does for GPT."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig, job: Job) -> None:
        super().__init__(config)
        model, rebuilder = job.model, Rebuilder(config)
        embed, head = model.embed, model.head
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.post_process = parallel_state.is_pipeline_last_stage()
        self.share_embeddings_and_output_weights = head.weight is embed.weight
        self._received: Tensor | None = None

        model.embed = model.head = None
        if not self.pre_process:
            model.rare_norm = None
        _keep_own_blocks(model)
        rebuilder.swap_within(model)
        if self.pre_process:
            self.embedding = model.embed = rebuilder.embedding(embed)
        if self.post_process:
            is_tied = self.share_embeddings_and_output_weights
            shared_with = self.embedding.word_embeddings if is_tied and self.pre_process else None
            model.head = rebuilder.head(head, "embed.weight" if is_tied else "head.weight", shared_with)
            self.output_layer = model.head.layer
        if job.checkpointing:
            model.checkpoint_blocks(lambda block, x: tensor_parallel.checkpoint(block, False, x))
        self.model, self.held = model, rebuilder.held
        if self.pre_process or self.post_process:
            self.setup_embeddings_and_output_layer()

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Keep what the schedule has received from the stage before."""
        (self._received,) = received

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits, or the activations for the next stage, with the sequence first."""
        output = self.model(tokens if self._received is None else self._received.transpose(0, 1))
        return output if self.post_process else output.transpose(0, 1).contiguous()


def _keep_own_blocks(model: Any) -> None:
    """Deal the blocks out in order. With fewer blocks than stages, the first and the last stage go without."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    names = list(model.blocks)
    for index, name in enumerate(names):
        if stage != (index * stages // len(names) if len(names) >= stages else index + 1):
            del model.blocks[name]
