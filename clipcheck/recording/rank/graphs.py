"""Reads an autograd graph before its backward pass runs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck import torch_private

_OPAQUE = ("CompiledFunction", "BackwardHookFunction")


def graph_nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    """Yield each node of the autograd graph that leads to some outputs, which are tensors or gradient edges."""
    roots = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    pending = list(dict.fromkeys(root for root in roots if root is not None))
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


class Graph:
    """The nodes that one call of `backward` is about to run."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        self.nodes = list(graph_nodes(outputs))
        self.leaves: dict[Any, Tensor] = {node: node.variable for node in self.nodes if hasattr(node, "variable")}
        """By the node that accumulates each one's gradient."""
        self._users: dict[Any, list[Any]] = {}
        for node in self.nodes:
            for following, _ in node.next_functions:
                self._users.setdefault(following, []).append(node)

    @property
    def is_opaque(self) -> bool:
        """Whether it has compiled code, or a module's backward hook, of which the inside cannot be seen."""
        return any(node.name().startswith(_OPAQUE) for node in self.nodes)

    @property
    def own_functions(self) -> list[Any]:
        """The nodes of the job's own autograd functions, whose backward pass need not be the derivative."""
        functions = ((node, torch_private.custom_function_of(node)) for node in self.nodes)
        return [node for node, function in functions if function and not function.__module__.startswith("torch.")]

    def is_rescaled(self, node: Any) -> bool:
        """Return whether a leaf's gradient comes through a hook of the job's, or straight from a constant factor."""
        if torch_private.has_gradient_hooks(self.leaves[node]):
            return True
        for user in self._users.get(node, ()):
            inputs = [following for following, _ in user.next_functions if following is not None]
            if len(inputs) == 1 and user.name().startswith(("MulBackward", "DivBackward")):
                return True
        return False

    def gathers_of(self, node: Any) -> list[Any]:
        """Return the nodes that redistribute a DTensor leaf, if the graph uses it in no other way."""
        if not isinstance(self.leaves[node], DTensor):
            return []
        gathers, pending = [], list(self._users.get(node, ()))
        while pending:
            user = pending.pop()
            if user.name() == "RedistributeBackward":
                gathers.append(user)
            elif user.name() in torch_private.REWRAPPING_NODES:
                pending += self._users.get(user, ())
            else:
                return []
        return gathers
