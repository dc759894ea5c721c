"""Clip functions for the tests of `clipcheck fuzz`."""

from torch.distributed.tensor import DTensor

from tests.subjects.right import gathering


def two_faults(parameters, max_norm, norm_type, pp_mesh=None):
    """The inf norm is taken for L2, and a Partial gradient is refused."""
    parameters = list(parameters)
    for grad in (parameter.grad for parameter in parameters):
        if isinstance(grad, DTensor) and any(place.is_partial() for place in grad.placements):
            raise NotImplementedError("no Partial")
    return gathering(parameters, max_norm, 2.0 if float(norm_type) == float("inf") else norm_type, pp_mesh)


_first = {}


def keeps_its_pipeline(parameters, max_norm, norm_type, pp_mesh=None):
    """Right in any one job: the pipeline of its first call is that of its process."""
    return gathering(parameters, max_norm, norm_type, _first.setdefault("pp_mesh", pp_mesh))


def tires(parameters, max_norm, norm_type, pp_mesh=None):
    """Wrong from the hundredth call of a process on, which no single case has."""
    _first["calls"] = _first.get("calls", 0) + 1
    return gathering(parameters, max_norm, norm_type, pp_mesh) * (2 if _first["calls"] >= 100 else 1)


def powers_in_their_own_dtype(parameters, max_norm, norm_type, pp_mesh=None):
    """Returns a norm whose terms are each gradient's norm to the power p, in that gradient's dtype."""
    parameters = list(parameters)
    powers = [(parameter.grad.norm(norm_type) ** norm_type).double() for parameter in parameters]
    gathering(parameters, max_norm, norm_type, pp_mesh)
    return sum(powers) ** (1 / norm_type)
