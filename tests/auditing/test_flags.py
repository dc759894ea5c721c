"""What an audit tells a clipper, so that an adapter can leave a job's own flags under test."""

import queue

import pytest
import torch
from torch import nn

import clipcheck
from tests.subjects.audited import summary


class Filtering(clipcheck.Clipper):
    """Leaves out what is flagged as shared, and notes every context that it is given."""

    contexts = queue.Queue()
    """An audit would put a list back as it was."""

    def clip(self, parameters, max_norm, norm_type, context):
        self.contexts.put(context)
        counted = [each.grad for each in parameters if not (context.audited and getattr(each, "shared", False))]
        norm = torch.nn.utils.get_total_norm(counted, norm_type)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm


@pytest.fixture(autouse=True)
def no_contexts_yet():
    Filtering.contexts.queue.clear()


def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    model(torch.randn(12, 16)).square().sum().backward()
    return model


def test_a_wrong_flag_reaches_the_clipper_in_every_probe():
    model, clipper = trained(), Filtering()
    assert clipcheck.audit(model, clipper, 0.1).ok
    model[2].weight.shared = True
    result = clipcheck.audit(model, clipper, 0.1)
    assert summary(result)[2] == ["left-out"] and "2.weight" in result.diagnosis
    assert len(clipper.contexts.queue) > 2 and all(context.audited for context in clipper.contexts.queue)


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        (lambda model: model, lambda model: (model,)),
        (lambda model: iter([model[0], model[2]]), lambda model: (model[0], model[2])),
        (lambda model: model.named_parameters(), lambda model: ()),
        (lambda model: dict(model.named_parameters()), lambda model: ()),
        (lambda model: [model[0], *model[2].parameters()], lambda model: ()),
    ],
    ids=["a module", "parts", "named parameters", "a dict", "a module beside parameters"],
)
def test_the_modules_are_passed_on_only_if_they_hold_every_parameter(given, parts):
    model, clipper = trained(), Filtering()
    assert clipcheck.audit(given(model), clipper, 0.1).ok
    assert tuple(clipper.contexts.queue[0].model_parts) == parts(model)


def test_a_context_is_no_audit_unless_it_says_so():
    context = clipcheck.Context(layout={}, device="cpu", mesh=None, expert_mesh=None, pp_mesh=None, facts={})
    assert (context.audited, context.model_parts) == (False, ())
