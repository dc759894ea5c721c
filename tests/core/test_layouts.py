import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.core import layouts
from clipcheck.core.errors import InputError
from clipcheck.core.layouts import parse_layout
from clipcheck.core.norms import norm_label, parse_norm
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.cases import Draw, Recipe
from clipcheck.fixtures.planted.features import features_of
from clipcheck.fixtures.planted.plan import params_of, plan_of
from clipcheck.fixtures.planted.values import plant
from clipcheck.fixtures.selection import Selection
from clipcheck.fixtures.trained.cases import Method


@pytest.mark.parametrize(
    "text",
    ["fsdp2-tp2", "tp2-fsdp2", "FSDP=2, TP=2", " fsdp2 x tp2 ", "fsdp2×tp2", "fsdp2xtp2", "tp:2 fsdp:2"],
)
def test_spellings(text):
    assert str(parse_layout(text)) == "fsdp2-tp2"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "write axes"),
        ("fsdp", "write axes"),
        ("fsdp-2", "write axes"),
        ("fsdp2.5", "write axes"),
        ("fsdp0", "size 0"),
        ("fdsp2", "Did you mean 'fsdp'"),
        ("hsdp4", "ddp2-fsdp2"),
        ("tp2-tp4", "twice"),
        ("fsdp4-ep3", "does not divide"),
        ("pp2-fsdp2-ep4", "does not divide"),
        ("ep2", "fsdp2-ep2"),
        ("fsdp65", "--max-ranks 65"),
    ],
)
def test_bad_layouts_name_their_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_layout(text)


def test_ep_borrows_ranks_and_the_limit_can_be_raised():
    assert parse_layout("fsdp8-ep4").ranks == 8
    assert parse_layout("fsdp128", 128).ranks == 128


@pytest.mark.parametrize(("text", "label"), [("1", "1"), ("L2", "2"), ("2.0", "2"), ("Linf", "inf"), ("1.5", "1.5")])
def test_norm_spellings(text, label):
    assert norm_label(parse_norm(text)) == label


@pytest.mark.parametrize("text", ["", "0", "-1", "0.5", "nan", "-inf", "fro", "1000"])
def test_bad_norms(text):
    with pytest.raises(InputError, match="--norm"):
        parse_norm(text)


@pytest.mark.parametrize("profile", ["quick", "default", "full"])
def test_ids_are_unique_and_every_layout_gets_every_usual_norm(profile):
    cases = list(registry.all_cases(Selection(profile)))
    assert len({case.id for case in cases}) == len(cases)
    for layout in Selection(profile).planted_layouts():
        assert {norm_label(case.p) for case in cases if case.layout == layout} >= {"1", "2", "3", "inf"}


def test_profiles_nest_and_built_in_layouts_are_many():
    quick, default, full = ({c.id for c in registry.all_cases(Selection(p))} for p in ("quick", "default", "full"))
    assert quick < default < full
    assert len(set(layouts.BUILT_IN)) >= 20


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: Recipe("typo", style="partial-norm"), "partial-norms"),
        (lambda: Draw(threshold="bellow"), "below"),
        (lambda: Method(attention="rings"), "ring"),
    ],
)
def test_a_typo_does_not_make_another_case(make, hint):
    with pytest.raises(ValueError, match=f"Did you mean '{hint}'"):
        make()


@st.composite
def any_layout(draw):
    axes = draw(st.dictionaries(st.sampled_from(layouts.AXES[:-1]), st.integers(1, 3), min_size=1, max_size=3))
    layout = parse_layout(" ".join(f"{axis}{size}" for axis, size in axes.items()))
    divisors = [n for n in range(1, layout.stage_ranks + 1) if layout.stage_ranks % n == 0]
    ep = draw(st.sampled_from([None, *divisors])) if axes.keys() - {"pp"} else None
    return parse_layout(f"{layout}-ep{ep}") if ep else layout


@given(any_layout(), st.randoms(use_true_random=False))
def test_the_ranks_hold_exactly_the_logical_gradients(layout, random):
    case = random.choice(
        [
            c
            for c in registry.all_cases(Selection("full", (layout,), patterns=("planted/*",)))
            if c.suite == "planted" and c.recipe.model != "large"
        ]
    )
    plan, draw = plan_of(case), case.recipe.draws[0]
    planting = plant(case, draw, seed=1)
    for param, positions in zip(params_of(case, draw), plan.positions, strict=True):
        for rank in param.live:
            total = sum(planting.inputs[member].gradients[param.name] for member in param.parts[rank].team)
            assert np.array_equal(total, planting.whole[positions[rank]], equal_nan=True)
    held = np.concatenate([where for positions in plan.positions for where in positions.values()])
    assert set(held) == set(range(plan.size))
    assert ("pipeline" in features_of(case)) == (layout["pp"] > 1)
