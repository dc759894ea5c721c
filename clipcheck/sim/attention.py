"""torch's attention kernels for GPUs: flash attention, its form for packed sequences, and flex attention."""

import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from clipcheck import torch_private
from clipcheck.core.importing import after_import
from clipcheck.core.rank_states import NotSimulated
from clipcheck.sim import device
from clipcheck.sim.device import KEY, NAME, on_host
from clipcheck.torch_private import aten_operator


def _wide(tensor: Tensor) -> Tensor:
    return on_host(tensor).to(torch.promote_types(tensor.dtype, torch.float32))


def _forward(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, by the CPU's flash attention in fp32."""
    kernel = aten_operator("_scaled_dot_product_flash_attention_for_cpu")
    output, logsumexp = kernel(_wide(query), _wide(key), _wide(value), 0.0, is_causal, **options)
    return output.to(NAME, query.dtype), logsumexp.to(NAME)


def _backward(tensors: list[Tensor], is_causal: bool, **options: Any) -> list[Tensor]:
    """`tensors` are the output's gradient, the query, the key, the value, the output and the log-sum-exp."""
    kernel = aten_operator("_scaled_dot_product_flash_attention_for_cpu_backward")
    gradients = kernel(*map(_wide, tensors), 0.0, is_causal, **options)
    return [gradient.to(NAME, tensors[1].dtype) for gradient in gradients]


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotSimulated("dropout inside a direct call of flash attention is not simulated")


def _unused_results(query: Tensor) -> tuple[Tensor, ...]:
    """Return the state of dropout, in two parts, and the mask for debugging. DTensor insists on their shapes."""
    return query.new_zeros(2, dtype=torch.uint64), query.new_zeros((), dtype=torch.uint64), query.new_zeros(0)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *_: Any, **options: Any
) -> tuple[Any, ...]:
    _refuse_dropout(dropout_p)
    output, logsumexp = _forward(query, key, value, is_causal, **options)
    return output, logsumexp, None, None, query.size(2), key.size(2), *_unused_results(query)


def _flash_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    return tuple(_backward(list(args[:6]), is_causal=args[11], **options))


def _choose_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Take flash attention where a GPU would. Context parallelism depends on that, and it saves memory."""
    with torch_private.without_torch_function():
        has_even_heads = query.dim() == 4 and query.shape[:2] == key.shape[:2] and query.size(3) == value.size(3)
        is_dense = all(tensor.numel() and tensor.stride(-1) == 1 for tensor in (query, key, value))
        if attn_mask is None and not dropout_p and has_even_heads and is_dense and query.dtype == value.dtype:
            flash = aten_operator("_scaled_dot_product_flash_attention")
            return flash(query, key, value, 0.0, is_causal, scale=scale)[0]
        return torch_private.composite_kernel(
            aten_operator("scaled_dot_product_attention"),
            *(query, key, value, attn_mask, dropout_p, is_causal),
            scale=scale,
            enable_gqa=enable_gqa,
        )


def _sequences(
    query_ends: Tensor | None, key_ends: Tensor, is_causal: bool, options: dict[str, Any]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the queries and the keys of each packed sequence, and the mask that is added to their scores."""
    left, right = options.pop("window_size_left", None), options.pop("window_size_right", None)
    options.pop("num_splits", None)
    if query_ends is None or any(value is not None for name, value in options.items() if name != "scale"):
        raise NotSimulated("this form of aten::_flash_attention_forward is not simulated")
    behind = math.inf if left is None or left < 0 else left
    ahead = 0 if is_causal else math.inf if right is None or right < 0 else right
    bounds = (itertools.pairwise(ends.tolist()) for ends in (query_ends, key_ends))
    for queries, keys in zip(*bounds, strict=True):
        if queries[0] < queries[1]:
            # Both are counted from the end of the sequence.
            distance = torch.arange(keys[0] - keys[1], 0) - torch.arange(queries[0] - queries[1], 0)[:, None]
            yield slice(*queries), slice(*keys), torch.where((-behind <= distance) & (distance <= ahead), 0, -math.inf)


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    """Turn (tokens, heads, width) into (1, heads, tokens, width). Grouped keys and values are repeated."""
    return tokens.repeat_interleave(heads // tokens.size(1), dim=1).transpose(0, 1)[None]


def _packed(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    query_ends, key_ends, _, _, dropout_p, is_causal, _ = args
    _refuse_dropout(dropout_p)
    heads = query.size(1)
    output, logsumexp = torch.zeros_like(query), query.new_zeros(heads, len(query), dtype=torch.float32)
    for queries, keys, mask in _sequences(query_ends, key_ends, is_causal, options):
        inputs = [_by_head(tensor, heads) for tensor in (query[queries], key[keys], value[keys])]
        attended, sums = _forward(inputs[0], inputs[1], inputs[2], False, attn_mask=mask, scale=options.get("scale"))
        output[queries], logsumexp[:, queries] = attended[0].transpose(0, 1), sums[0]
    return output, logsumexp, *_unused_results(query)


def _packed_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, logsumexp, query_ends, key_ends, _, _, _, is_causal, *_ = args
    results = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    for queries, keys, mask in _sequences(query_ends, key_ends, is_causal, options):
        parts = (gradient[queries], query[queries], key[keys], value[keys], output[queries])
        tensors = [*(_by_head(part, query.size(1)) for part in parts), logsumexp[None, :, queries]]
        gradients = _backward(tensors, False, attn_mask=mask, scale=options.get("scale"))
        for result, tokens, by_head in zip(results, (queries, keys, keys), gradients, strict=True):
            result[tokens] = by_head[0].transpose(0, 1).unflatten(1, (result.size(1), -1)).sum(2)
    return tuple(results)


def _unfuse_flex_attention(module: ModuleType) -> None:
    """torch's operator gets its backward pass from the compiler. Its plain form has one through autograd."""

    def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> tuple[Tensor, ...]:
        with torch.autocast(NAME, enabled=False):
            return torch_private.plain_flex_attention(query, key, value, *args)

    vars(module).update(flex_attention_hop=attend, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True)


def install() -> None:
    """Give the device these kernels."""
    device.register("scaled_dot_product_attention", _choose_kernel, f"Autograd{KEY}")
    device.register("_scaled_dot_product_flash_attention", _flash)
    device.register("_scaled_dot_product_flash_attention_backward", _flash_backward)
    device.register("_flash_attention_forward", _packed)
    device.register("_flash_attention_backward", _packed_backward)
    after_import("torch.nn.attention.flex_attention", _unfuse_flex_attention)
