"""Sketches what each backward pass of a step gives each parameter, before anything accumulates or reduces it.

Sketches are linear, so the judge can find the weight of each of these contributions in the gradient that reaches the
clip. A pass is written as soon as it ends, so memory does not grow with the microbatches.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck import torch_private
from clipcheck.capture.leaves import Address, LeafPiece, Leaves
from clipcheck.capture.parameters import Parameters
from clipcheck.capture.summarising import Summarisers
from clipcheck.capture.tensors import has_values
from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import CONTRIBUTION_ROW, BackwardPass, Contributor, Line, LossTerm
from clipcheck.recording.rank import losses, snapshots
from clipcheck.recording.rank.graphs import Graph
from clipcheck.recording.rank.writing import RankWriter

Gradients = Sequence[Tensor | None]
_MEASURED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Source(NamedTuple):
    """What a row of contributions is of, until the parameter's name is known."""

    address: Address
    shape: tuple[int, ...]
    size: int
    dtype: str
    is_kept: bool


class ContributionWatcher:
    """Follows a step's backward passes. `guarded(function, ...)` runs a hook, and keeps its errors from the job."""

    def __init__(self, step: int, writer: RankWriter, leaves: Leaves, guarded: Callable[..., Any]) -> None:
        self._step, self._writer, self._leaves, self._guarded = step, writer, leaves, guarded
        self._summarisers = Summarisers()
        self._numbers: dict[_Source, int] = {}
        self._named: set[_Source] = set()
        self._rescaled: set[int] = set()
        self._unfused: set[int] = set()
        self.powers: Counter[Address] = Counter()
        """The sum of the squares of all that each parameter was given."""
        self.factor_of: Callable[[Address], float] | None = None
        """In a probe, the factor that each parameter's contributions are given."""
        self._index = -1
        self._pass = BackwardPass(step, -1)
        self._handles: dict[Any, Any] = {}
        self._sums: dict[int, Tensor] = {}
        """By the number of their source: the power, and then the sketch."""
        self._terms: dict[int, LossTerm] = {}
        self._means: dict[int, float] = {}
        self._functions: dict[str, tuple[list[Tensor], list[Tensor]]] = {}
        """By name: the norms of the gradients that an autograd function was given, and of those that it gave."""

    def begin_pass(self, outputs: Sequence[Any], **fields: Any) -> None:
        """Call this before an outermost backward pass, with what else is known of it."""
        self._index += 1
        self._pass = BackwardPass(self._step, self._index, loss_value=_loss_value(outputs), **fields)

    def watch(self, graph: Graph) -> None:
        """Hook into a graph of the current pass. Reentrant checkpointing makes further ones as the pass runs."""
        trained = {node: leaf for node, leaf in graph.leaves.items() if self._leaves.is_parameter(leaf)}
        self._leaves.note(list(trained.values()))
        for node, leaf in trained.items():
            if node not in self._handles:
                self._watch_leaf(graph, node, leaf)
        for node, reader in losses.loss_readers(graph.nodes):
            self._hook(node, functools.partial(self._read_loss, len(self._handles), reader))
        for node in losses.whole_means(graph.nodes):
            self._hook(node, functools.partial(self._read_mean, len(self._handles)))
        for node in graph.own_functions if dist.is_initialized() else ():
            measure = functools.partial(self._guarded, self._measure_function, node.name())
            self._handles[node, "after"] = self._handles.get((node, "after")) or node.register_hook(measure)
        self._pass = dataclasses.replace(
            self._pass,
            may_rescale=self._pass.may_rescale or graph.is_opaque,
            has_free_input=self._pass.has_free_input or len(trained) < len(graph.leaves),
        )

    def _hook(self, node: Any, read: Callable[[Gradients], Gradients | None]) -> None:
        if node not in self._handles:
            self._handles[node] = node.register_prehook(functools.partial(self._guarded, read))

    def _watch_leaf(self, graph: Graph, node: Any, leaf: Tensor) -> None:
        if graph.is_rescaled(node):
            self._rescaled.add(id(leaf))
        if gathers := graph.gathers_of(node):
            for gather in gathers:
                self._hook(gather, functools.partial(self._take, self._leaves.gathered_pieces, leaf))
        elif hasattr(leaf, "grad_added_to_main_grad") and id(leaf) not in self._unfused:
            self._hook(node, functools.partial(self._take_fused, leaf, self._main_grad(leaf)))
        else:
            self._hook(node, functools.partial(self._take, self._leaves.pieces, leaf))

    def _measure_function(self, name: str, gave: Gradients, was_given: Gradients) -> None:
        with snapshots.reading():
            for norms, gradients in zip(self._functions.setdefault(name, ([], [])), (was_given, gave), strict=True):
                for gradient in gradients:
                    values = None if gradient is None else torch_private.awaited(torch_private.local(gradient))
                    if values is not None and has_values(values) and values.dtype in _MEASURED_DTYPES:
                        wide = torch.promote_types(values.dtype, torch.float32)
                        norms.append(torch.linalg.vector_norm(values.detach(), dtype=wide))

    def _read_loss(self, order: int, reader: losses.Reader, gradients: Gradients) -> None:
        with snapshots.reading():
            if term := reader(gradients):
                self._terms[order] = term

    def _read_mean(self, order: int, gradients: Gradients) -> None:
        with snapshots.reading():
            term = losses.read_whole_loss(gradients)
        self._means[order] = term.total if term else 0.0

    def _take(self, pieces_of: Callable[..., Iterable[LeafPiece]], leaf: Tensor, gradients: Gradients) -> Any:
        """Sketch a gradient on its way to a leaf. In a probe, return what is to take its place."""
        gradient = gradients[0]
        if gradient is None or not has_values(torch_private.awaited(torch_private.local(gradient)), sparse_too=True):
            return None
        with snapshots.reading():
            if self.factor_of is not None:
                gradient = _scaled(gradient, functools.partial(pieces_of, leaf), self.factor_of)
            for given in pieces_of(leaf, gradient):
                for number, sums in self._sketches(given):
                    self._add(number, sums)
                if id(leaf) in self._rescaled:
                    self._rescaled.add(given.address[0])
        return None if self.factor_of is None else (gradient, *gradients[1:])

    def _sketches(self, given: LeafPiece) -> list[tuple[int, Tensor]]:
        parts: list[tuple[Piece, Tensor, bool]] = [(given.piece, given.values, False)]
        if given.kept is not None and (values := given.kept_values()) is not None:
            parts.append((given.kept, values, True))
        sketches = []
        for piece, values, is_kept in parts:
            source = _Source(given.address, piece.shape, piece.size, given.piece.dtype, is_kept)
            sums = self._summarisers[values.device].power_and_sketch(piece, values, given.scale)
            sketches.append((self._numbers.setdefault(source, len(self._numbers)), sums))
        return sketches

    def _add(self, number: int, sums: Tensor) -> None:
        self._sums[number] = self._sums[number] + sums if number in self._sums else sums

    def _main_grad(self, leaf: Any) -> list[tuple[int, Tensor]]:
        with snapshots.reading():
            return [sketch for given in self._leaves.pieces(leaf, leaf.main_grad) for sketch in self._sketches(given)]

    def _take_fused(self, leaf: Any, earlier: list[tuple[int, Tensor]], gradients: Gradients) -> Any:
        """A fused kernel adds straight into Megatron's `main_grad`, and gives the leaf a tensor of no meaning."""
        if not leaf.grad_added_to_main_grad:
            self._unfused.add(id(leaf))
            return self._take(self._leaves.pieces, leaf, gradients)
        for (number, now), (_, before) in zip(self._main_grad(leaf), earlier, strict=True):
            added = now - before
            added[0] = added[1:].square().mean()
            self._add(number, added)
        return self._take(self._leaves.pieces, leaf, gradients) if getattr(leaf, "zero_out_wgrad", False) else None

    def take_asked(self, inputs: Sequence[Any], gradients: Gradients) -> Gradients:
        """Sketch what `torch.autograd.grad` returns for parameters, and return what the job is to get."""
        leaves = [edge if isinstance(edge, Tensor) else getattr(edge.node, "variable", None) for edge in inputs]
        returned = list(gradients)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.nn.Parameter) and has_values(torch_private.local(leaf)):
                self._leaves.note([leaf])
                if replaced := self._take(self._leaves.pieces, leaf, [returned[index]]):
                    returned[index] = replaced[0]
        return tuple(returned)

    def end_pass(self) -> list[LossTerm]:
        """Take the hooks out of the job, write what is left of the pass, and return the terms of its loss."""
        self.close()
        terms = [self._terms[order] for order in sorted(self._terms)]
        self._write_pass()
        return terms

    def close(self) -> None:
        """Leave nothing in the job."""
        while self._handles:
            self._handles.popitem()[1].remove()

    def _write_pass(self) -> None:
        if not self._sums and not self._terms:
            return
        rows, sources = np.zeros(len(self._sums), CONTRIBUTION_ROW), list(self._numbers)
        with snapshots.reading(), np.errstate(over="ignore"):
            for index, (number, on_device) in enumerate(self._sums.items()):
                sums = on_device.cpu().numpy()
                rows[index] = number, sums[0], sums[1:]
                if not sources[number].is_kept and math.isfinite(sums[0]):
                    self.powers[sources[number].address] += sums[0]
            functions = []
            for name, sides in self._functions.items():
                given, gave = (sum(float(norm) ** 2 for norm in norms) for norms in sides)
                functions.append((name, given, gave))
        terms = tuple(self._terms[order] for order in sorted(self._terms))
        written = dataclasses.replace(
            self._pass, offset=self._writer.store([rows]), count=len(rows), losses=terms, functions=tuple(functions)
        )
        means = tuple(self._means[order] for order in sorted(self._means))
        self._writer.write(Line(backward=dataclasses.replace(written, means=means)))
        self._sums, self._terms, self._means, self._functions = {}, {}, {}, {}

    def name_sources(self, parameters: Parameters) -> None:
        """Write which parameter each row is of. Call it at each update, which may come in the middle of a pass."""
        self._write_pass()
        pieces, contributors = pieces_by_address(parameters), []
        for source, number in self._numbers.items():
            piece = pieces.get(source.address)
            if source not in self._named and piece is not None:
                self._named.add(source)
                contributor = Contributor(
                    self._step, number, piece.name, piece.mesh, source.shape, source.size, source.dtype
                )
                is_rescaled = source.address[0] in self._rescaled
                contributors.append(dataclasses.replace(contributor, is_kept=source.is_kept, is_rescaled=is_rescaled))
        if contributors:
            self._writer.write(Line(contributors=contributors))


def pieces_by_address(parameters: Parameters) -> dict[Address, Piece]:
    """Return the pieces of the models' own parameters, whose leaves get the gradients."""
    pieces = {}
    for holder in parameters:
        for index, piece in enumerate(() if holder.is_master else holder.pieces):
            pieces[id(holder.tensor), index] = piece
    return pieces


def _loss_value(outputs: Sequence[Any]) -> float | None:
    loss = torch_private.local(outputs[0]) if outputs and isinstance(outputs[0], Tensor) else None
    with snapshots.reading():
        if loss is None or loss.numel() != 1 or not has_values(loss := torch_private.awaited(loss)):
            return None
        return float(loss.detach().real)


def _scaled(
    gradient: Tensor, pieces_of: Callable[[Tensor], Iterable[LeafPiece]], factor_of: Callable[[Address], float]
) -> Tensor:
    """Return a copy of a gradient, in which each parameter's share has its factor."""
    values = torch_private.awaited(torch_private.local(gradient)).clone()
    copy = torch_private.dtensor_like(gradient, values) if isinstance(gradient, DTensor) else values
    for given in pieces_of(copy):
        (values if values.is_sparse else given.values).mul_(factor_of(given.address))
    return copy
