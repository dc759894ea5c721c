"""Faulty steps for the NumPy clip. Each is a dict of keywords for `Clip`, so that faults can be combined."""

import numpy as np

from tests.numpy_ranks.numpy_prober import EPS, powers_of, right_coefficient, right_root, right_share


def counting(rules):
    """Change the share of each parameter whose name ends in a key: by a factor, or by keywords of `right_share`."""

    def share(job, param):
        rule = next((rule for ending, rule in rules.items() if param.name.endswith(ending)), {})
        return right_share(job, param, **rule) if isinstance(rule, dict) else rule * right_share(job, param)

    return {"share": share}


def norm(change):
    return {"norm": lambda job, norms: np.broadcast_to(change(job, norms), norms.shape)}


def coefficient(change):
    return {"coefficient": lambda job, norms: change(job, norms, right_coefficient(job, norms))}


def epsilon(eps):
    return coefficient(lambda job, norms, right: np.minimum(1, job.max_norm / (norms + eps)))


def first_rank(powers, axis, keepdims):
    return powers.take([0], axis)


def add_norms(powers, axis, keepdims):
    return np.sqrt(powers).sum(axis, keepdims=keepdims) ** 2


def local_norms(job):
    return right_root(job, np.array([powers_of(job, param) for param in job.params if param.name in job.grads]))


def elements(job):
    return np.concatenate([values for grads in job.grads.values() for values in grads.values()])


def _own_norm(job, name, rank, values, coefficient):
    param = next(param for param in job.params if param.name == name)
    return values * min(1, job.max_norm / (right_share(job, param)[rank] ** (1 / job.p) + EPS))


OVER_COUNTED = counting({"norm": {"tp": np.sum}})
NOT_SCALED = coefficient(lambda job, norms, right: np.ones_like(right))
SCALED_TWICE = coefficient(lambda job, norms, right: right**2)
SKIPS_BIAS = {"scale": lambda job, name, rank, values, coefficient: values if name == "bias" else values * coefficient}
OWN_NORM = {"scale": _own_norm}
LOGS_LOCAL = {"logged": lambda job, returned: local_norms(job)}
TOUCHES_WEIGHT = {"afterwards": lambda job: job.extras.update({1: {"touched": ("the weight bias",)}})}
DROPS_GRADIENT = {"afterwards": lambda job: job.grads["bias"].pop(2)}
NO_KNOWN_CAUSE = norm(lambda job, norms: norms * (1.07 if np.count_nonzero(elements(job)) > 50 else 1))
