"""Placement against placement: the figures, their agreement, and the sentences. Nothing here needs a browser."""

import itertools
import math
import random

import numpy as np
import pytest
from msgspec.structs import replace

from clipcheck.core.results import CheckRecord, ExpectedRecord, ParamRecord, Run
from clipcheck.core.verdict import Verdict
from clipcheck.judge.wholes import summarise
from clipcheck.reports import markdown, parity, reading, tally
from clipcheck.reports.parity import words
from clipcheck.reports.parity.figures import GRADIENTS, Agreement, Quantity, agreement
from clipcheck.reports.reading import Results, Section
from clipcheck.reports.upgrading import upgraded_result
from tests import samples
from tests.made_up_jobs import Job, compare
from tests.made_up_results import BOUND, COEFFICIENT, NAMES, ROOT_2, compared, layouts_to_compare, shard_of, trained
from tests.recording.test_verdicts import ON_DDP, ON_FSDP, ON_FSDP_TP, NeverSummed, Summed


def tables_of(results):
    (group,) = tally.groups_of(Results([Section(Run(), list(results))]))[0]
    return parity.tables(group)


def said(results, baseline=None):
    (table,) = tables_of(results)
    return words.sentences(table, columns_of(table)[baseline] if baseline else table.baseline)


def columns_of(table):
    return {column.label: column for column in (table.reference, *table.columns)}


def agreements(table, one, other):
    one, other = (columns_of(table)[label].figures for label in (one, other))
    return [agreement(one.get(quantity), other.get(quantity)).value for quantity in Quantity]


def test_equal_gradients_and_another_logged_norm_are_said_in_one_sentence():
    assert said([compared("fsdp2"), compared("fsdp4", logged=ROOT_2)]) == [
        "The gradients, norms and coefficients are bitwise equal on fsdp2 and fsdp4; "
        "their logged norms differ by √2 (ratio 1.41421)."
    ]


def test_the_baseline_decides_the_ratio():
    results = [compared("fsdp2"), compared("fsdp4", 2)]
    assert "norms and logged norms differ by a factor of 2." in said(results)[0]
    assert "norms and logged norms differ by a factor of 2 (ratio 0.5)" in said(results, "fsdp4")[0]


def test_the_parameters_that_differ_are_named():
    wrong = compared("tp2", change=lambda name, right: right * (2 if "norm" in name else 1))
    assert (
        "after the clip differ in `blocks.0.norm.weight` and `blocks.1.norm.weight`"
        in said([compared("fsdp2"), wrong])[0]
    )


def test_layouts_that_are_wrong_alike_agree_with_each_other():
    table = tables_of(layouts_to_compare())[0]
    assert agreements(table, "ddp2-fsdp2", "ddp2-tp2") == ["bitwise", *["within bound"] * 4]
    assert agreements(table, "ddp2-fsdp2", "fsdp2") == ["bitwise", *["different"] * 4]
    assert [column.label for column in table.rows[0]] == ["fsdp1", "fsdp2"]


def test_two_errors_of_one_size_are_not_taken_for_the_same_error():
    def off_along(direction):
        return lambda name, right: right + COEFFICIENT * direction

    results = [
        compared(name, change=off_along(sign * np.array([2, 1, 0, 0]))) for name, sign in (("tp2", 1), ("tp4", -1))
    ]
    assert agreements(tables_of(results)[0], "tp2", "tp4")[-1] == "both wrong"


@pytest.mark.parametrize("seed", range(20))
def test_agreement_is_true_of_the_values_themselves(seed):
    chance, values = random.Random(seed), {}

    def case(layout):
        factor = chance.choice([1, 1, 1 + 2e-7, ROOT_2, ROOT_2 * (1 + 2e-7), 0, math.nan])
        noise = chance.choice([0, 0, 0, 1e-7, 0.1]) * np.random.default_rng(chance.randrange(3)).normal(size=4)

        def change(name, right):
            values[layout, name] = np.float32(right * factor * (1 + noise * (name == NAMES[1])))
            return values[layout, name].astype(float)

        return compared(layout, change=change)

    (table,) = tables_of([case(f"fsdp{size}") for size in range(1, 9)])
    for one, other in itertools.product(table.columns, repeat=2):
        found = {name: agreement(*(each.params[Quantity.AFTER][name] for each in (one, other))) for name in NAMES}
        for name, grade in found.items():
            own, theirs = values[one.label, name], values[other.label, name]
            distance, bound = np.linalg.norm(own - theirs), BOUND * (np.linalg.norm(own) + np.linalg.norm(theirs))
            assert (grade == Agreement.BITWISE) == (own.tobytes() == theirs.tobytes())
            assert grade != Agreement.BOUNDED or distance <= bound
            assert grade != Agreement.DIFFERENT or not distance <= bound
        whole = agreement(one.figures[Quantity.AFTER], other.figures[Quantity.AFTER])
        assert whole == max(found.values(), key=list(Agreement).index)


def test_a_digest_does_not_depend_on_the_layout_and_sees_one_bit():
    right = {"w": np.arange(1.0, 7.0)}

    def record(*shards):
        return summarise(shards, right, {"w": 1e-6}, Verdict({}))[0]

    whole = shard_of("w", right["w"])
    halves = [
        type(whole)(
            "w", (i,), "fp32", whole.part._replace(shape=(3,), box=((run,),), replica=(i,)), right["w"][slice(*run)]
        )
        for i, run in enumerate([(0, 3), (3, 6)])
    ]
    nudged = shard_of("w", np.nextafter(right["w"], [1, 2, 3, 4, 5, 7]), rank=1)
    assert record(whole).digest == record(*halves).digest != record(nudged).digest
    assert (record(whole, nudged).digest, record(whole, nudged).copies_differ) == ("", True)
    assert (record(halves[0]).grade, record(whole).grade, record(nudged).grade) == (
        "outside",
        "bitwise",
        "within bound",
    )


def test_what_is_shown_as_bitwise_prints_as_one_number():
    """The first release gave both of these readings of a coefficient the grade bitwise."""
    older = [
        replace(compared(layout), before=(), after=(), coefficient=None, coefficients=[reading] * 2)
        for layout, reading in (("fsdp2", 0.294151694), ("tp2", 0.294151681))
    ]
    (table,) = tables_of(older)
    assert agreements(table, "fsdp2", "tp2") == ["not compared", "bitwise", "bitwise", "bitwise", "within bound"]
    assert "never called bitwise equal" in next(words.notes(table))
    released = tally.groups_of(reading.read([samples.RELEASE]))[0]
    for each in (table, *tables_of(layouts_to_compare()), *(t for group in released for t in parity.tables(group))):
        for one, other in itertools.combinations([each.reference, *each.columns] if each.share_gradients else [], 2):
            for quantity in one.figures.keys() & other.figures.keys():
                pair = one.figures[quantity], other.figures[quantity]
                assert agreement(*pair) != Agreement.BITWISE or pair[0].value == pair[1].value


def test_a_layout_whose_model_had_to_grow_is_not_compared_with_the_others():
    results = [trained("fsdp2", (1,), (1.0,)), trained("fsdp4", (1,), (1.0,)), trained("fsdp5", (1,), (1.5,))]
    assert [[column.label for column in table.columns] for table in tables_of(results)] == [
        ["fsdp2", "fsdp4"],
        ["fsdp5"],
    ]


def test_recorded_jobs_are_compared_with_each_other_too(tmp_path):
    jobs = Job(steps=1), Summed(**ON_FSDP, steps=1), Summed(**ON_DDP, steps=1), NeverSummed(**ON_FSDP_TP, steps=1)
    compare(tmp_path, *jobs)
    results = reading.read([tmp_path / "report"])
    (table,) = tables_of(result for _, result in results)
    assert agreements(table, "job1", "job2") == ["bitwise"] * 5
    assert agreements(table, "job0", "job1") == [*["different"] * 4, "within bound"]
    text = (tmp_path / "report/report.md").read_text()
    assert "The gradients before the clip differ in `layers.1.norm.weight` on job0 and job3" in text
    assert "| layers.1 | norm.weight | **× 3** | **copies differ by 0.79** |" in text


def test_each_audit_is_set_against_its_own_true_values():
    params = [
        ParamRecord(name="h.10.w", error=0.5, ranks=[0], factor=COEFFICIENT / 2, norm=1.0),
        ParamRecord(name="h.9.w", error=1e-8, norm=2.0),
    ]
    audit = replace(
        compared("fsdp2", 2), id="audit/fsdp2/L2/fp32/job", suite="audit", before=(), after=(), params=params
    )
    (table,) = tables_of([audit, replace(audit, id="audit/fsdp2/L2/fp32/later")])
    assert (words.sentences(table, table.baseline), len(table.rows)) == ([], 2)
    assert [table.names(quantity) for quantity in GRADIENTS] == [["h.9.w", "h.10.w"]] * 2
    assert "| h.10 | w | **× 0.5** |" in markdown.render(Results([Section(Run(), [audit])]))


@pytest.mark.parametrize("suite", ["parity", "audit"])
def test_a_number_on_which_ranks_differ_has_its_ratio(suite):
    result = compared("fsdp2", logged=0.5)
    (table,) = tables_of([replace(result, suite=suite, logged=[result.norms[0], result.logged[1]])])
    own, baseline = (column.figures[Quantity.LOGGED] for column in (*table.columns, table.baseline))
    assert words.cell(own, baseline).endswith("(different, ranks differ, ratio 0.5)")


@pytest.mark.parametrize(
    ("name", "layer"),
    [("model.layers.12.experts.3.w", "model.layers.12"), ("0.weight", "0"), ("fc1.weight", "fc1"), ("scale", "scale")],
)
def test_a_parameter_belongs_to_its_first_numbered_module(name, layer):
    assert parity.layer_of(name) == layer


@pytest.mark.parametrize(
    ("ratio", "name"),
    [(ROOT_2, "√2"), (1 / 3, "3"), (math.sqrt(6), "√6"), (1.4, ""), (1.0, ""), (math.nan, ""), (0, "")],
)
def test_a_ratio_is_named_only_if_it_is_that_number(ratio, name):
    assert words.factor_name(ratio, BOUND) == name


def test_the_brief_form_of_a_thousand_parameters_is_a_few_lines():
    names = [f"layers.{i}.{part}" for i in range(250) for part in ("norm", "up", "gate", "down")]
    wrong = compared("tp2", names=names, change=lambda name, right: right * (2 if name.endswith("norm") else 1))
    text = markdown.render(Results([Section(Run(), [compared("fsdp2", names=names), wrong])]))
    assert "| layers.0, layers.1, layers.2 and 247 more | norm | **× 2** |" in text
    assert "The other 750 parameters do not differ" in text and len(text) < 5000


def test_the_brief_form_starts_with_the_implementations_that_differ():
    results = [compared(layout, impl=impl) for impl in ("control", "mine") for layout in ("fsdp2", "fsdp4")]
    text = markdown.render(Results([Section(Run(), [*results, compared("tp2", norm=2.0)])]))
    section = text.partition("## Cross-placement parity")[2]
    assert section.index("### mine") < section.index("### control")


def test_older_results_mark_only_what_is_wrong_in_the_call_that_they_show():
    checks = {
        "logged": CheckRecord(grade="outside", message="call 1: got 2.0", ranks=[0]),
        "nonfinite": CheckRecord(grade="outside", message="call 2: got 4.0", ranks=[0, 1]),
    }
    fields = {"norms": [4.0, 4.0], "logged": [2.0, 4.0], "expected": ExpectedRecord(norm=4.0)}
    (call,) = upgraded_result(samples.result("nan", "fail", failed=list(checks), checks=checks, **fields)).calls
    assert (call.number, call.failed) == (1, {"logged": [0]})


def test_real_ranks_give_equal_digests_on_every_layout(lab):
    cases = [f"parity/{layout}/L2/fp32/rough" for layout in ("fsdp1", "fsdp2", "pp2-tp2")]
    (table,) = tables_of(lab.run("control", case) for case in cases)
    for label in ("fsdp2", "pp2-tp2"):
        before, *_, coefficient, after = agreements(table, "fsdp1", label)
        assert (before, coefficient, after) == ("bitwise",) * 3
