"""What explains an update of another length."""

import pytest
import torch

from clipcheck.core.recording_format import Group
from clipcheck.judge.pair_updates import ratio_of_counts


def last_update(gradients):
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weight], betas=(0.9, 0.99))
    for gradient in gradients:
        before, weight.grad = weight.item(), torch.full_like(weight, gradient)
        optimizer.step()
    return weight.item() - before


@pytest.mark.parametrize("gradients", [[2.0], [2.0, -0.5], [2.0, -0.5, 1.0]])
def test_a_step_on_zeros_explains_adams_shorter_update_and_no_other(gradients):
    factor = last_update([0.0, *gradients]) / last_update(gradients)
    settings = {"betas[0]": 0.9, "betas[1]": 0.99}
    ahead, right = (Group((), settings, len(gradients) + more) for more in (1, 0))
    assert ratio_of_counts(ahead, right) == pytest.approx(factor)
    assert ratio_of_counts(right, right) is None
    assert ratio_of_counts(Group((), {"momentum": 0.9}, 2), right) is None
