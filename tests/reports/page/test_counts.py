"""Every count on the page agrees with every other, under any filters."""

import itertools
import random
import re
from collections import Counter

import pytest

from clipcheck.core.results import BAD, JUDGED
from clipcheck.reports import reading, tally
from clipcheck.reports.findings import ranked_findings
from tests import samples
from tests.reports.page.conftest import settled

STATUSES = {
    "": lambda result: True,
    "new failure": lambda result: result.outcome in BAD,
    "any failure": lambda result: result.status in BAD,
    "not judged": lambda result: result.status not in JUDGED,
    **{outcome: lambda result, outcome=outcome: result.outcome == outcome for outcome in tally.OUTCOMES},
}
READ = """() => {
  const shown = (selector, within = document) =>
    [...within.querySelectorAll(selector)].filter((each) => !each.closest("[hidden]"));
  const texts = (selector, within) => shown(selector, within).map((each) => each.textContent);
  return {
    bar: texts("#shown"), outcomes: texts("#outcomes .badge"), matrices: texts("#matrices summary .badge"),
    implementations: texts("#implementations .badges .badge"),
    cells: shown(".matrix a span").map((each) => `${each.textContent.slice(1)} ${each.className}`),
    total: texts("#findings-count"), ranks: texts(".rank > .count"), unjudged: texts("#not-judged-count"),
    reasons: texts(".reason .number"), advice: texts(".advice .cases"),
    findings: shown(".finding").map((each) => ({
      number: Number(each.dataset.finding), counts: texts(".cases", each), layouts: texts(".chip b", each),
      example: texts(".example", each)[0], sentence: texts(".sentence", each)[0], command: texts("pre", each)[0],
    })),
  };
}"""


def numbers(texts):
    return [int(number.replace(",", "")) for text in texts for number in re.findall(r"\d[\d,]*", text)]


def by_outcome(badges):
    return sum((Counter({text.split()[-1]: numbers([text])[0]}) for text in badges), Counter())


def check_counts(page, groups, impl, norm, dtype, status):
    def matches(group, result):
        is_named = impl in ("", group.label) and norm in ("", result.norm) and dtype in ("", result.dtype)
        return is_named and STATUSES[status](result)

    results = [result for group in groups for result in group.results if matches(group, result)]
    seen, counts = page.evaluate(READ), tally.count(results)
    assert numbers(seen["bar"])[0] == len(results)
    assert by_outcome(seen["outcomes"]) == by_outcome(seen["matrices"]) == by_outcome(seen["cells"]) == counts
    assert by_outcome(seen["implementations"]) == counts or not all(group.is_judged for group in groups)
    unjudged = counts["unsupported"] + counts["skip"]
    assert sum(numbers(seen["unjudged"])) == sum(numbers(seen["reasons"])) == unjudged
    assert sum(numbers(seen["advice"])) == sum(len(result.advice) for result in results)

    findings = {
        number: own
        for number, finding in enumerate(ranked_findings(groups))
        if (own := [result for result in finding.results if matches(finding.group, result)])
    }
    assert [each["number"] for each in seen["findings"]] == list(findings)
    failures = sum(result.status in BAD for result in results)
    assert numbers(seen["total"]) == ([len(findings), failures] if findings else [])
    assert sum(numbers(seen["ranks"])) == len(findings)
    for each, own in zip(seen["findings"], findings.values(), strict=True):
        assert {*numbers(each["counts"]), sum(numbers(each["layouts"]))} == {len(own)}
        assert each["example"] == own[0].id and (own[0].id in each["command"] or own[0].suite == "audit")
        assert own[0].diagnosis is None or each["sentence"] == own[0].diagnosis.replace("`", "")


@pytest.mark.parametrize("source", ["mixed", "release"])
def test_all_counts_agree_under_any_filters(visit, mixed, source):
    path = mixed if source == "mixed" else samples.RELEASE
    groups = tally.groups_of(reading.read([path]))[0]
    results = [result for group in groups for result in group.results]
    columns = (
        [group.label for group in groups],
        *([getattr(each, name) for each in results] for name in ("norm", "dtype")),
    )
    chance = random.Random(0)
    filters = [("", "", "", status) for status in STATUSES]
    filters += [
        (*(chance.choice(["", chance.choice(own)]) for own in columns), each) for each in [*STATUSES, *[""] * 8]
    ]
    folds = "&".join(["open=reasons", *(f"open=matrix-{group.label}" for group in groups)])
    page = visit(path, f"#{folds}")
    for chosen in filters:
        for name, value in zip(("impl", "norm", "dtype", "status"), chosen, strict=True):
            page.evaluate("([name, value]) => { filters.elements[name].value = value }", [name, value])
        page.dispatch_event("#filters", "change")
        check_counts(settled(page), groups, *chosen)


def test_new_failures_are_those_that_the_verdict_counts(visit, mixed):
    page = visit(mixed, "#status=new failure")
    failed, _, known, *_ = numbers([page.inner_text("#verdict")])
    assert numbers([page.inner_text("#shown")])[0] == failed
    assert numbers([visit(mixed, "#status=known").inner_text("#shown")])[0] == known


def test_a_list_has_as_many_cases_as_the_link_that_opens_it(visit, mixed):
    page = visit(mixed, "#norm=inf&dtype=bf16&open=reasons")
    kinds = (".finding[open] a.cases", ".finding[open] .chip", ".matrix a", ".advice a.cases")
    for link in itertools.chain.from_iterable(page.locator(f"{kind}:visible").all()[:2] for kind in kinds):
        text = link.inner_text()
        count = sum(numbers([text])) if " " not in text or "case" in text else numbers([text])[-1]
        link.click()
        assert settled(page).locator("#panel tbody tr").count() == count, text
        page.go_back()
        page.wait_for_selector("#panel", state="hidden")
