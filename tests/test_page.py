"""`report.html`, in a real browser."""

import os
import random
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from clipcheck.reports import html, reading
from clipcheck.reports.html import packing
from tests import samples
from tests.made_up_jobs import Job, compare
from tests.test_recorded_verdicts import ON_FSDP, ON_FSDP_TP, NeverSummed

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = os.environ.get("CLIPCHECK_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH, or its path in CLIPCHECK_BROWSER")
HSDP = "parity/ddp2-fsdp2/L2/fp32/basic"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser, sample, tmp_path):
    context, troubles = browser.new_context(offline=True), []
    expect.set_options(timeout=30_000)

    def open_page(address="", results=sample):
        (tmp_path / "report.html").write_text(html.render(reading.read([results])), encoding="utf-8")
        page = context.new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda request: request.url.startswith("file:") or troubles.append(request))
        page.goto((tmp_path / "report.html").as_uri() + address)
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        return page

    yield open_page
    context.close()
    assert troubles == []


def test_it_reads_from_the_verdict_down(visit):
    page = visit()
    expect(page.locator("#verdict")).to_contain_text("6 of 11 judged cases failed (1 unsupported), under torch 2.13.0")
    headings = ["Findings", "Advice", "Not judged", "Conformance", "Cross-placement parity"]
    expect(page.locator("main h2")).to_have_text(headings)
    finding = page.locator(".finding", has_text="Counted more than once")
    expect(finding).to_contain_text("once for each rank of ddp")
    expect(finding.locator("pre")).to_have_text(f"clipcheck run --impl {samples.OVER_COUNTS} --case {HSDP}")


@pytest.mark.parametrize(
    ("label", "value", "count", "findings"),
    [
        ("Implementation", "torch", 6, ["Overflow", "Local value logged"]),
        ("Norm", "inf", 2, ["Local value logged"]),
        ("Dtype", "fp16", 1, ["Overflow"]),
        ("Status", "error", 1, ["Raises"]),
        ("Status", "unsupported", 1, []),
    ],
)
def test_a_filter_narrows_everything_and_survives_a_reload(visit, label, value, count, findings):
    page = visit()
    page.get_by_label(label, exact=True).select_option(value)
    for _ in range(2):
        expect(page.locator("#shown")).to_have_text(f"{count} of 12 cases")
        expect(page.locator(".finding:visible h4")).to_have_count(len(findings))
        expect(page.locator(".finding:visible h4")).to_contain_text(findings)
        assert sum(int(text[1:]) for text in page.locator(".matrix a span").all_inner_texts()) == count
        page.reload()
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#shown")).to_have_text("12 cases")


def test_findings_stand_under_their_harm_and_what_was_not_judged_follows_the_filter(visit):
    page = visit()
    ranks = ["Training silently changed", "An error on some ranks", "Only the logged number wrong"]
    expect(page.locator("#findings h3")).to_have_text(ranks)
    expect(page.locator("#not-judged")).to_contain_text("1 unsupported")
    page.get_by_label("Implementation", exact=True).select_option(samples.RAISES)
    expect(page.locator("#findings h3:visible")).to_have_text(ranks[1:2])
    expect(page.locator("#not-judged")).to_be_hidden()


def test_a_cell_opens_to_a_case_by_keyboard(visit):
    page = visit("#impl=torch")
    cell = page.get_by_role("link", name="fsdp2, inf: 2 fail")
    cell.press("Enter")
    expect(page.locator("#panel tbody tr")).to_have_count(2)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#panel-title")).to_have_text("parity/fsdp2/Linf/fp32/basic")
    wrong_rank = page.locator("#by-rank tr", has=page.locator(".wrong")).locator("th").inner_text()
    expect(page.locator(".mesh td.wrong")).to_have_text(wrong_rank.replace("rank", "✗"))
    page.go_back()
    expect(page.locator("#panel-title")).to_have_text("torch: fsdp2, inf")
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(cell).to_be_focused()
    assert page.url.endswith("#impl=torch")


def test_a_link_opens_a_case_with_its_ranks_and_stack(visit):
    page = visit(f"#of={samples.RAISES}&case=planted/fsdp2/L1/fp32/basic")
    expect(page.locator(".mesh td")).to_have_text(["0", "✗ 1"])
    page.get_by_text("stack of rank 1").click()
    expect(page.locator("#panel details[open]")).to_contain_text("ValueError: no <b>L1</b> | here")


def test_parity_shows_the_step_of_the_staircase(visit):
    page = visit(f"#impl={samples.OVER_COUNTS}")
    expect(page.locator("#parity-view tbody tr", has_text="ddp2-fsdp2")).to_contain_text("different")
    line = page.locator(".ratios text", has_text="√2").last.evaluate("text => text.previousSibling.getAttribute('y1')")
    assert float(page.locator(".ratios circle.differs").get_attribute("cy")) == pytest.approx(float(line), abs=0.1)
    page.get_by_label("Gradients").select_option("trained mlp, first step, L2, fp32")
    expect(page.locator(".steps figcaption")).to_contain_text("departs from it: ddp2-fsdp2")


@pytest.mark.parametrize("address", ["", f"#of={samples.OVER_COUNTS}&case={HSDP}"])
def test_it_fits_a_phone(visit, address):
    page = visit(address)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("[document.documentElement, panel].every(box => box.scrollWidth <= box.clientWidth)")


def test_users_text_stays_text(visit, tmp_path):
    page = visit(results=samples.write(tmp_path / "r.jsonl", [samples.hostile()]))
    page.locator(".finding a").last.click()
    expect(page.locator("#diagnosis")).to_contain_text("</script><script>alert(1)</script>")
    expect(page.locator("img, #panel script, main script")).to_have_count(0)


def test_a_case_is_listed_under_each_of_its_causes(visit, tmp_path):
    page = visit(results=samples.write(tmp_path / "r.jsonl", samples.with_several_causes()))
    finding = page.locator(".finding", has_text="Local value logged")
    expect(finding.locator("p").first).to_have_text(samples.LOGGED_LOCALLY.sentence)
    finding.get_by_role("link", name="1 case").click()
    expect(page.locator("#panel tbody th")).to_have_text(["planted/fsdp2/L2/fp32/basic"])
    page.keyboard.press("Escape")
    page.locator(".finding", has_text="Counted more than once").get_by_role("link", name="2 cases").click()
    expect(page.locator("#panel tbody th")).to_have_count(2)


def test_an_error_of_the_diagnosis_stands_beside_the_verdict(visit, tmp_path):
    page = visit(results=samples.write(tmp_path / "r.jsonl", samples.with_several_causes()))
    expect(page.locator("#notices")).to_contain_text("diagnosis raised an exception on 1 case")
    page.locator(".finding .hint", has_text="the verdict stands").get_by_role("link").click()
    expect(page.locator("#panel .badge.fail")).to_be_visible()
    expect(page.locator("#diagnosis-error pre")).to_contain_text("KeyError: <lost>")


def test_the_first_release_s_results_open(visit):
    page = visit("#of=wrong_clips.py:is_killed&case=planted/ddp2/L2/fp32/basic", samples.RELEASE)
    expect(page.locator("#diagnosis")).to_contain_text("SIGKILL")
    expect(page.locator(".finding")).to_have_count(29)


def test_past_its_size_limit_it_keeps_the_failures_and_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "CASES_IN_A_BLOCK", 1)
    monkeypatch.setattr(packing, "DETAIL_BYTES", 2000)
    results = [
        samples.result("a", reason=random.Random(0).randbytes(2000).hex()),
        samples.result("z", "fail", diagnosis="Wrong."),
    ]
    page = visit(f"#of=mine&case={results[1].id}", samples.write(tmp_path / "r.jsonl", results))
    expect(page.locator("#diagnosis")).to_have_text("Wrong.")
    expect(page.locator("#notices")).to_contain_text("without their values")


def test_recorded_jobs_have_a_table_whose_names_stay_text(visit, tmp_path):
    class Hostile(NeverSummed):
        def name(self, name, where):
            return name.replace("embed", "<img src=x onerror=alert(1)>")

    compare(tmp_path, Hostile({"tp": 1}), Job(**ON_FSDP), Hostile(**ON_FSDP_TP))
    page = visit(results=tmp_path / "report")
    expect(page.locator("main h2:visible")).to_have_text(["Findings", "Parameter × layout"])
    expect(page.locator(".jobs tbody tr", has_text="<img src=x")).to_be_visible()
    page.get_by_label("Show only the wrong parameters").check()
    expect(page.locator(".jobs tbody tr:not(.summary):visible th")).to_have_text(["layers.1.norm.weight"])
    page.locator(".jobs thead").get_by_role("link", name="job2").click()
    expect(page.locator("#panel")).to_contain_text("copies differ")
