"""Swaps the layers of a job's model for Megatron's, with the same weights. Every flag on a parameter is theirs.

The model keeps its own forward pass, whose activations have the batch first. Megatron's have the sequence first, and
under tensor parallelism each rank has a stretch of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

_ROW_PARALLEL = ("out", "down", "adapter_out")
"""The model's other linear layers are column-parallel."""


class LocalWeight(NamedTuple):
    """Says what this rank holds of one weight of the job's model."""

    parameters: Sequence[Tensor]
    """There is one for each of this rank's experts, or else just one."""
    tp_dim: int | None = None
    """Each parameter is split over tp along this dimension."""
    is_expert: bool = False


class SequenceFirst(nn.Module):
    """Calls one of Megatron's linear layers on activations that have the batch first."""

    def __init__(self, layer: nn.Module, shared_with: nn.Module | None = None) -> None:
        """`shared_with` holds the weight, if the layer has none of its own."""
        super().__init__()
        self.layer, self.shared_with = layer, shared_with

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output."""
        shared = {} if self.shared_with is None else {"weight": self.shared_with.weight}
        return self.layer(x.transpose(0, 1).contiguous(), **shared)[0].transpose(0, 1)


class Embedding(nn.Module):
    """Holds Megatron's embedding under the name by which its language models know it."""

    def __init__(self, word_embeddings: VocabParallelEmbedding) -> None:
        super().__init__()
        self.word_embeddings = word_embeddings

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the embeddings of this rank's stretch of the sequence."""
        x = self.word_embeddings(tokens)
        return x.transpose(0, 1) if self.word_embeddings.reduce_scatter_embeddings else x


class Gate(nn.Module):
    """Scores tokens with the weight of Megatron's router, whose own `gating` raises without Transformer Engine.

    The model chooses their experts itself, since it biases the scores.
    """

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self.router = layer.router

    def forward(self, tokens: Tensor) -> Tensor:
        """Return each token's score for each expert."""
        return nn.functional.linear(tokens, self.router.weight)


class RoutedExperts(nn.Module):
    """Takes tokens through the dispatcher and the experts of Megatron's MoE layer."""

    def __init__(self, layer: MoELayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Return each token's output. `tokens` are sorted by expert, and `counts` says how many each one has."""
        layer = self.layer
        routing_map = torch.eye(len(counts), dtype=torch.bool, device=tokens.device).repeat_interleave(counts, dim=0)
        dispatched = layer.dispatch(*layer.preprocess(tokens, routing_map.to(tokens.dtype), routing_map))
        return layer.postprocess(layer.combine(layer.routed_experts_compute(*dispatched)[0]), None)


class Rebuilder:
    """Makes Megatron's layers for a model's, and notes by name where each weight has gone."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config = config
        self.held: dict[str, LocalWeight] = {}
        self._common = {"config": config, "init_method": config.init_method}

    def embedding(self, old: nn.Embedding) -> Embedding:
        """Return the embedding, split over its vocabulary."""
        scatters = self.config.sequence_parallel
        new = VocabParallelEmbedding(*old.weight.shape, reduce_scatter_embeddings=scatters, **self._common)
        self._load("embed.weight", old.weight, LocalWeight([new.weight], 0))
        return Embedding(new)

    def head(self, old: nn.Linear, weight_name: str, shared_with: nn.Module | None) -> SequenceFirst:
        """Return the head, which gives every rank of tp all the logits."""
        options = {"bias": False, "gather_output": True, "skip_weight_param_allocation": shared_with is not None}
        new = ColumnParallelLinear(old.in_features, old.out_features, **options, **self._common)
        if shared_with is None:
            self._load(weight_name, old.weight, LocalWeight([new.weight], 0))
        return SequenceFirst(new, shared_with)

    def swap_within(self, module: Any, prefix: str = "") -> None:
        """Swap every norm, linear layer and mixture of experts that a module holds, at any depth."""
        for name, child in list(module.named_children()):
            if isinstance(child, nn.LayerNorm):
                setattr(module, name, self._norm(f"{prefix}{name}", child))
            elif isinstance(child, nn.Linear):
                setattr(module, name, self._linear(f"{prefix}{name}", child, name in _ROW_PARALLEL))
            elif hasattr(child, "experts"):
                self._swap_experts(f"{prefix}{name}", child)
            else:
                self.swap_within(child, f"{prefix}{name}.")

    def _norm(self, name: str, old: nn.LayerNorm) -> nn.Module:
        new = FusedLayerNorm(self.config, len(old.weight), old.eps)
        self._load(f"{name}.weight", old.weight, LocalWeight([new.weight]))
        self._load(f"{name}.bias", old.bias, LocalWeight([new.bias]))
        return new

    def _linear(self, name: str, old: nn.Linear, is_row_parallel: bool) -> nn.Module:
        sizes, options = (old.in_features, old.out_features), {"bias": old.bias is not None, **self._common}
        if is_row_parallel:
            new = RowParallelLinear(*sizes, input_is_parallel=True, skip_bias_add=False, **options)
        else:
            new = ColumnParallelLinear(*sizes, **options)
        self._load(f"{name}.weight", old.weight, LocalWeight([new.weight], 1 if is_row_parallel else 0))
        if old.bias is not None:
            self._load(f"{name}.bias", old.bias, LocalWeight([new.bias], None if is_row_parallel else 0))
        return SequenceFirst(new)

    def _swap_experts(self, name: str, old: Any) -> None:
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        new = MoELayer(self.config, MoESubmodules(experts=ModuleSpec(SequentialMLP, submodules=linears)))
        self._load(f"{name}.router.weight", old.router.weight, LocalWeight([new.router.weight]))
        is_split = self.config.expert_tensor_parallel_size > 1
        for weight, linear, dim in (("up", "linear_fc1", 0), ("down", "linear_fc2", 1)):
            parameters = [getattr(expert, linear).weight for expert in new.experts.local_experts]
            whole = getattr(old.experts, weight)[new.local_expert_indices]
            self._load(f"{name}.experts.{weight}", whole, LocalWeight(parameters, dim if is_split else None, True))
        old.router, old.experts = Gate(new), RoutedExperts(new)

    def _load(self, name: str, whole: Tensor, held: LocalWeight) -> None:
        tp = parallel_state.get_tensor_model_parallel_group()
        for parameter, values in zip(held.parameters, whole.detach() if held.is_expert else [whole], strict=True):
            shard = values if held.tp_dim is None else values.chunk(tp.size(), held.tp_dim)[tp.rank()]
            parameter.data.copy_(shard.detach())
            parameter.requires_grad_(whole.requires_grad)
        if whole.requires_grad:
            self.held[name] = held
