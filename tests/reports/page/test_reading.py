"""The page shows what its filters and headings say, and nothing that misleads."""

import math

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from clipcheck.core.results import StepRecord, WeightsRecord
from tests import samples, warm_jobs
from tests.made_up_jobs import Job, compare
from tests.made_up_results import ROOT_2, compared, trained
from tests.recording.test_verdicts import ON_FSDP_TP, NeverSummed
from tests.reports.page.conftest import choose, settled

BROKEN_NUMBERS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(/(?<![\\w./])\\d+\\.\\d+(?![\\w.])/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(match[0]);
    }
  }
  return broken;
}"""


@pytest.fixture
def show(visit, tmp_path):
    return lambda results, *args, **kwargs: visit(samples.write(tmp_path / "r.jsonl", results), *args, **kwargs)


def test_every_section_and_the_banner_follow_the_filters_and_name_what_they_show(show):
    right = [compared(layout, impl="torch", p=p) for layout in ("fsdp2", "tp2") for p in ("2", "inf")]
    page = show([*right, compared("fsdp2", impl="wrong"), compared("tp2", ROOT_2, impl="wrong")])
    expect(page.locator("#parity-subject")).to_have_text("wrong: planted basic, L2, fp32")
    choose(choose(page, "Norm", "2"), "Implementation", "torch")
    expect(page.locator("#parity-subject")).to_have_text("torch: planted basic, L2, fp32")
    expect(page.locator("#parity .apart:not(.key), #parity td.wrong")).to_have_count(0)
    expect(page.locator("#filtered-verdict.good")).to_have_text("torch, L2 norm: no failure in 2 judged cases.")
    expect(page.locator(".scope:visible")).to_have_text(["Only torch, L2 norm"] * 2)
    choose(page, "Gradients", "planted basic, L2, fp32").get_by_role("button", name="Clear").click()
    expect(settled(page).locator("#filtered-verdict")).to_be_hidden()
    expect(page.locator("#parity-subject")).to_have_text("wrong: planted basic, L2, fp32")
    expect(page.locator(".scope:visible")).to_have_count(0)
    expect(choose(page, "Status", "hang").locator("#parity-view")).to_contain_text("No case that compares layouts")
    expect(page.locator("#heat")).to_be_hidden()


def test_a_layer_s_count_stays_whatever_is_hidden_and_the_search_is_lenient(show):
    names = [f"blocks.0.{part}.weight" for part in "abcdefgh"]
    wrong = compared("tp2", names=names, change=lambda name, right: right * (2 if name in names[:2] else 1))
    page = show([compared("fsdp2", names=names), wrong])
    page.get_by_label("Only what differs").check()
    expect(settled(page).locator(".heat .count")).to_have_text(" 2 of 8 differ")
    page.get_by_label("Names that contain").fill(" B.Weight ")
    expect(page.locator(".heat tbody th")).to_have_text(["blocks.0.b.weight"])


def test_a_line_breaks_at_a_nan_step(show):
    steps = [StepRecord(norm=norm, due_norm=norm) for norm in (1.0, 2.0, math.nan, 3.0, 4.0)]
    plot = show([replace(trained("fsdp2", (1, 1, 1)), steps=steps)]).locator(".steps").first
    points = plot.locator("polyline").evaluate_all("lines => lines.map(line => line.points.length)")
    assert points == [2, 2, 2, 2]
    expect(plot.locator(".nonfinite")).to_have_text("nan")


def test_a_layout_with_failures_is_never_shown_as_just_right(show):
    later = replace(trained("ddp2", (1, 1, 3)), status="fail", failed=["trajectory"])
    elsewhere = samples.case("fsdp2/L2/fp32/rough", "fail")
    page = show([later, trained("fsdp2", (1, 1, 1)), trained("fsdp4", (1, 1, 1)), elsewhere])
    assert page.input_value("#parity-base") == "fsdp2"
    expect(page.locator("#parity-view")).to_contain_text("These values do not show what fails on ddp2: trajectory.")
    expect(page.locator("#other-failures a")).to_have_text("fsdp2 ✗ 1")


def test_the_picker_of_gradients_names_layouts_and_has_the_wrong_first(visit, mixed):
    groups = visit(mixed).locator("#parity-set optgroup")
    assert groups.evaluate_all("all => all.map(group => group.label)") == [
        "Wrong on some layout",
        "Right on all their layouts",
    ]
    expect(groups.last.locator("option")).to_have_text("planted basic, inf, fp32: fsdp1, fsdp2")
    expect(groups.first.locator("option").first).to_contain_text("✗ fsdp4")


def test_a_recorded_case_shows_the_real_error_of_a_wrong_parameter(visit, tmp_path):
    _, result = compare(tmp_path, Job(), NeverSummed(**ON_FSDP_TP))
    wrong = next(param for param in result["params"] if param.get("copies_differ"))
    page = visit(tmp_path / "report", f"#case={result['id']}")
    cells = page.locator("#panel tr", has_text=f"✗ {wrong['name']}").locator("td.wrong").all_inner_texts()
    assert [float(cell.removeprefix("✗ ")) for cell in cells] == pytest.approx(
        [wrong["reference_error"], wrong["copies_error"]], rel=0.01
    )
    expect(page.locator(".checks")).not_to_contain_text("bit for bit")
    page.keyboard.press("Escape")
    expect(page.locator(".heat td.apart").last).to_have_text(f"✗ {wrong['copies_error']:.2g} copies")
    expect(page.locator("#heat-view .terms")).to_contain_text('With "copies", ranks that should hold the same')
    expect(page.locator(".finding > :last-child")).to_contain_text("Fix:")


def test_the_parameter_that_holds_a_nan_is_listed_first(show, lab):
    result = lab.run("torch", "planted/fsdp2/Linf/fp32/nan-in-blocks.0.norm.weight")
    row = show([result], f"#case={result.id}").locator("#panel h3:text('By parameter') + div tbody tr").first
    expect(row).to_contain_text("blocks.0.norm.weightNaN")


@pytest.mark.parametrize("address", ["", "#case=parity/ddp2-tp2/L2/fp32/basic", "#case=trained/fsdp4/L2/fp32/mlp"])
def test_on_a_phone_no_number_breaks_between_its_digits(visit, mixed, address):
    assert visit(mixed, address, width=400).evaluate(BROKEN_NUMBERS) == []


def test_the_matrix_is_a_few_keys_from_the_top(visit, mixed):
    page = visit(mixed)
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator(".matrix a").first).to_be_focused()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("way", "cells"),
    [("drops-first", ["0", "0", "1", "1", "1", "1"]), ("doubles-first", ["↑ 2", "↑ 2", "1", "1", "1", "1"])],
)
def test_a_dropped_or_doubled_microbatch_is_seen_in_the_picture(visit, tmp_path, way, cells):
    warm_jobs.check(tmp_path, warm_jobs.warm_job("accumulating.py", 2, f"by-hand {way}"))
    picture = visit(tmp_path).locator(".weights")
    expect(picture.locator("figcaption")).to_contain_text("embed.weight, blocks.0.norm.weight")
    expect(picture.locator("td")).to_have_text(cells)
    colours = picture.locator("td").evaluate_all("all => all.map(cell => getComputedStyle(cell).backgroundColor)")
    assert colours[0] == colours[1] != colours[2] == colours[5]


def test_one_dropped_microbatch_among_256_ranks_is_marked(show):
    weights = [[0.0 if (row, rank) == (5, 200) else 1.0 for rank in range(256)] for row in range(16)]
    record = WeightsRecord(
        step=1, count=9, microbatches=list(map(str, range(1, 17))), weights=weights, uneven=[(5, 200)]
    )
    job = replace(samples.result(), id="recorded/<i>job", suite="recorded", layout="<i>job", contributions=[record])
    page = show([job], width=400)
    expect(page.locator(".weights td.dropped")).to_have_attribute("title", "microbatch 6 on rank 200 counts 0 times")
    expect(page.locator(".weights figcaption")).to_contain_text("<i>job")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
