"""Cross-placement parity on the page: its table, its heat map and its plots."""

import itertools

import pytest
from playwright.sync_api import expect

from clipcheck.reports.parity import words
from clipcheck.reports.parity.figures import Quantity
from tests import samples
from tests.made_up_results import compared, layouts_to_compare, trained
from tests.reports.page.conftest import choose, settled
from tests.reports.test_parity_report import columns_of, tables_of

ROWS = """rows => rows.map((row) => [
  [...row.querySelectorAll(".chip")].map((chip) => chip.textContent.replace("✗ ", "")),
  [...row.querySelectorAll("td")].map((cell) => cell.querySelector(".grade")?.textContent.replace(/✗ |[A-Z]$/g, "")),
])"""


def test_the_page_and_the_markdown_say_the_same_against_every_baseline(visit, mixed):
    page, table = visit(mixed), tables_of(layouts_to_compare())[0]
    columns = columns_of(table)
    for label, baseline in columns.items():
        choose(page, "Baseline", label)
        expect(page.locator("#sentences li")).to_have_text(
            [text.replace("`", "") for text in words.sentences(table, baseline)]
        )
        for labels, grades in page.locator("#comparison tbody tr").evaluate_all(ROWS):
            column = baseline if label in labels else columns[labels[0]]
            for quantity, grade in zip(Quantity, grades, strict=True):
                assert grade in words.cell(column.figures[quantity], baseline.figures[quantity]), (label, labels)


def test_a_case_s_panel_has_the_cells_of_the_table(visit, sample):
    page = visit(sample, f"#impl={samples.OVER_COUNTS}&set=trained mlp, first step, L2, fp32&baseline=one device")
    for labels, grades in page.locator("#comparison tbody tr").evaluate_all(ROWS)[1:]:
        page.locator("#comparison").get_by_role("link", name=labels[0]).first.click()
        assert [
            text.removeprefix("✗ ") for text in settled(page).locator("#compared .grade").all_inner_texts()
        ] == grades
        page.keyboard.press("Escape")


def test_the_ratio_is_a_number_and_a_step_of_the_staircase(visit, sample):
    page = visit(sample, f"#impl={samples.OVER_COUNTS}")
    expect(page.locator("#comparison tbody tr", has_text="ddp2-fsdp2")).to_contain_text("ratio 1.41421")
    line = page.locator(".ratios .tick", has_text="√2").last.evaluate("text => text.previousSibling.getAttribute('x1')")
    assert float(page.locator(".ratios circle.differs").get_attribute("cx")) == pytest.approx(float(line), abs=0.1)


def test_one_wrong_parameter_among_a_thousand_is_in_view(visit, tmp_path):
    names = [f"layers.{i}.{part}" for i in range(250) for part in ("norm", "up", "gate", "down")]
    results = [
        compared("fsdp2", names=names),
        compared("fsdp4", 2, names=names),
        compared("tp2", names=names, change=lambda name, right: right * (3 if name == "layers.200.gate" else 1)),
    ]
    page = visit(samples.write(tmp_path / "r.jsonl", results))
    rows = page.locator(".heat tbody th")
    expect(rows).to_contain_text(
        ["layers.0 to layers.199", "layers.200", "norm", "up", "gate", "down", "layers.201 to"]
    )
    expect(rows).to_have_count(7)
    page.locator("[data-param='layers.200.gate']").click()
    expect(page.locator("#heat-param li")).to_contain_text(["tp2: different, × 3", "fsdp4: different, × 0.5"])
    rows.first.get_by_role("button").click()
    expect(rows).to_have_count(207)
    page.get_by_label("Names that contain").fill("17.up")
    expect(rows).to_have_text(["layers.17.up", "layers.117.up", "layers.217.up"])


def test_step_plots_name_their_lines_and_part_those_that_coincide(visit, mixed):
    page = visit(mixed, "#set=trained mlp, first step, L2, fp32")
    norms, differences = page.locator(".steps").all()
    expect(norms.locator(".legend li")).to_have_text(
        ["✗ fsdp4", "✗ fsdp4, logged", "✗ ddp2-fsdp2", "fsdp2", "one device"]
    )
    expect(differences.locator(".legend li")).to_have_text(["✗ fsdp4", "fsdp2", "one device"])
    assert {"-2e-7", "0", "1e-7"} <= set(differences.locator(".tick").all_text_contents())
    expect(page.locator(".step-values tbody tr").nth(1)).to_have_text("24040.00000440logged 2056")


@pytest.mark.parametrize(
    "due", [(3.0, 3.0), (1.0, 1 + 1e-5), (0.0, 0.0), (1e-30, 3e-30), (1.0, 1e308), (1.0, 1 + 2e-16)]
)
def test_no_axis_has_two_equal_labels(visit, tmp_path, due):
    page = visit(samples.write(tmp_path / "r.jsonl", [trained("fsdp2", (1, 1 + 1e-15), due)]))
    plots = [plot.locator(".tick").all_text_contents() for plot in page.locator(".steps").all()]
    assert plots and all(len(set(labels)) == len(labels) > 1 for labels in plots)
    assert "nan" not in itertools.chain(*plots)
