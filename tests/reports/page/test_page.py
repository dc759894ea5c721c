"""`report.html`, in a real browser."""

import random

import pytest
from playwright.sync_api import expect

from clipcheck.reports.html import packing
from tests import samples
from tests.made_up_jobs import Job, compare
from tests.recording.test_verdicts import ON_FSDP, ON_FSDP_TP, NeverSummed
from tests.reports.page.conftest import choose

HSDP = "parity/ddp2-fsdp2/L2/fp32/basic"
IS_ON_SCREEN = "box => box.getBoundingClientRect().bottom <= innerHeight"


def test_it_reads_from_the_verdict_down(visit, sample):
    page = visit(sample)
    expect(page.locator("#verdict")).to_contain_text("6 of 11 judged cases failed (1 unsupported), under torch 2.13.0")
    headings = ["Findings", "Not judged", "Cross-placement parity", "Conformance", "Advice"]
    expect(page.locator("main h2")).to_have_text(headings)
    finding = page.locator(".finding", has_text="Counted more than once")
    expect(finding).to_contain_text("once for each rank of ddp")
    expect(finding.locator("pre")).to_have_text(f"clipcheck run --impl {samples.OVER_COUNTS} --case {HSDP}")


@pytest.mark.parametrize("width", [1280, 400])
def test_the_first_screen_has_the_verdict_the_worst_finding_and_what_was_not_judged(visit, mixed, width):
    page = visit(mixed, width=width)
    for part in ("#verdict", ".finding .sentence", ".reason summary", "#more-reasons"):
        expect(page.locator(part).first).to_be_visible()
        assert page.locator(part).first.evaluate(IS_ON_SCREEN), part
    expect(page.locator(".finding[open]", has_text="Overflow").first.locator(".terms")).to_contain_text(
        "synced: the check that before the clip"
    )


def test_findings_stand_under_their_harm_and_what_was_not_judged_follows_the_filter(visit, sample):
    page = visit(sample)
    ranks = ["Training silently changed", "An error on some ranks", "Only the logged number wrong"]
    expect(page.locator("#findings h3")).to_have_text(ranks)
    expect(page.locator("#not-judged")).to_contain_text("1 unsupported")
    choose(page, "Implementation", samples.RAISES)
    expect(page.locator("#findings h3:visible")).to_have_text(ranks[1:2])
    expect(page.locator("#not-judged")).to_be_hidden()


def test_a_cell_opens_to_a_case_by_keyboard(visit, sample):
    page = visit(sample, "#impl=torch")
    cell = page.get_by_role("link", name="fsdp2, inf: 2 fail")
    cell.press("Enter")
    expect(page.locator("#panel tbody tr")).to_have_count(2)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#panel-title")).to_have_text("parity/fsdp2/Linf/fp32/basic")
    wrong_rank = page.locator(".by-rank tr", has=page.locator(".wrong")).locator("th").inner_text()
    expect(page.locator(".mesh td.wrong")).to_have_text(wrong_rank.replace("rank", "✗"))
    page.go_back()
    expect(page.locator("#panel-title")).to_have_text("torch: fsdp2, inf")
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(cell).to_be_focused()
    assert page.url.endswith("#impl=torch")


def test_a_link_opens_a_case_with_its_ranks_and_stack(visit, sample):
    page = visit(sample, f"#of={samples.RAISES}&case=planted/fsdp2/L1/fp32/basic")
    expect(page.locator(".mesh td")).to_have_text(["0", "✗ 1"])
    page.get_by_text("stack of rank 1", exact=True).click()
    expect(page.locator("#panel details[open]")).to_contain_text("ValueError: no <b>L1</b> | here")


def test_a_nan_case_shows_each_failing_call_and_marks_only_what_is_wrong_in_it(visit, lab, tmp_path):
    result = lab.run("torch", "planted/fsdp2/Linf/fp32/nan-in-blocks.0.norm.weight")
    page = visit(samples.write(tmp_path / "r.jsonl", [result]), f"#case={result.id}")
    expect(page.locator("#panel h4")).to_have_text(
        ["Call 1, which fails logged", "Call 2, which fails logged, nonfinite"]
    )
    finite, with_nan = page.locator(".by-rank").all()
    expect(finite.locator(".wrong")).to_have_text(["✗ 2"])
    expect(with_nan.locator("tbody tr").first).to_contain_text("nan")


def test_a_trained_case_says_which_step_it_shows(visit, sample):
    for layout, title in (("fsdp2", "Step 2 of 2"), ("ddp2-fsdp2", "Step 1 of 2, which fails norm")):
        page = visit(sample, f"#case=trained/{layout}/L2/fp32/mlp")
        expect(page.locator("#panel h4")).to_contain_text(title)
    expect(page.locator(".checks tr", has_text="trajectory")).to_contain_text("follow one device's, step by step")


@pytest.mark.parametrize(
    "address", ["", "#set=trained mlp, first step, L2, fp32", "#case=parity/ddp2-tp2/L2/fp32/basic"]
)
def test_on_a_phone_only_the_heat_map_and_the_steps_scroll_and_they_say_so(visit, mixed, address):
    page = visit(mixed, address, width=400)
    assert page.evaluate("[document.documentElement, panel].every(box => box.scrollWidth <= box.clientWidth)")
    wide = page.locator(".scroll").evaluate_all(
        "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1)"
        ".map(box => [box.firstChild.classList[0], box.previousSibling.textContent])"
    )
    assert set(map(tuple, wide)) <= {(name, "Scroll sideways for more →") for name in ("heat", "step-values")}
    expect(page.locator(".matrix").first.locator("thead th").last).to_have_text("inf")


def test_users_text_stays_text(visit, tmp_path):
    page = visit(samples.write(tmp_path / "r.jsonl", [samples.hostile()]))
    page.locator(".finding .example a").click()
    expect(page.locator("#diagnosis")).to_contain_text("</script><script>alert(1)</script>")
    expect(page.locator("img, #panel script, main script")).to_have_count(0)


def test_a_case_is_listed_under_each_of_its_causes(visit, tmp_path):
    page = visit(samples.write(tmp_path / "r.jsonl", samples.with_several_causes()))
    finding = page.locator(".finding", has_text="Local value logged")
    expect(finding.locator(".sentence")).to_have_text(samples.LOGGED_LOCALLY.sentence)
    finding.get_by_role("link", name="1 case").click()
    expect(page.locator("#panel tbody th")).to_have_text(["planted/fsdp2/L2/fp32/basic"])
    page.keyboard.press("Escape")
    page.locator(".finding", has_text="Counted more than once").get_by_role("link", name="2 cases").click()
    expect(page.locator("#panel tbody th")).to_have_count(2)


def test_an_error_of_the_diagnosis_stands_beside_the_verdict(visit, tmp_path):
    page = visit(samples.write(tmp_path / "r.jsonl", samples.with_several_causes()))
    expect(page.locator("#notices")).to_contain_text("diagnosis raised an exception on 1 case")
    page.locator(".finding .hint", has_text="the verdict stands").get_by_role("link").click()
    expect(page.locator("#panel .badge.fail")).to_be_visible()
    expect(page.locator("#diagnosis-error pre")).to_contain_text("KeyError: <lost>")


def test_the_first_release_s_results_open(visit):
    page = visit(samples.RELEASE, "#of=wrong_clips.py:is_killed&case=planted/ddp2/L2/fp32/basic")
    expect(page.locator("#diagnosis")).to_contain_text("SIGKILL")
    expect(page.locator(".finding")).to_have_count(29)


def test_past_its_size_limit_it_keeps_the_failures_and_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "CASES_IN_A_BLOCK", 1)
    monkeypatch.setattr(packing, "DETAIL_BYTES", 3500)
    results = [
        samples.result("a", reason=random.Random(0).randbytes(2000).hex()),
        samples.result("z", "fail", diagnosis="Wrong."),
    ]
    page = visit(samples.write(tmp_path / "r.jsonl", results), f"#of=mine&case={results[1].id}")
    expect(page.locator("#diagnosis")).to_have_text("Wrong.")
    expect(page.locator("#notices")).to_contain_text("without their values")


def test_recorded_jobs_have_a_table_whose_names_stay_text(visit, tmp_path):
    class Hostile(NeverSummed):
        def name(self, name, where):
            return name.replace("embed", "<img src=x onerror=alert(1)>")

    compare(tmp_path, Hostile({"tp": 1}), Job(**ON_FSDP), Hostile(**ON_FSDP_TP))
    page = visit(tmp_path / "report")
    expect(page.locator("main h2:visible")).to_have_text(["Findings", "Recorded jobs", "Cross-placement parity"])
    expect(page.locator(".heat tr", has_text="<img src=x")).to_be_visible()
    page.get_by_label("Only what differs").check()
    expect(page.locator(".heat tbody tr")).to_have_text(["layers.1.norm.weight✗ 0.3✗ 0.79 copies"])
    page.locator(".jobs thead").get_by_role("link", name="job2").click()
    expect(page.locator("#panel")).to_contain_text("copies differ")
