"""The address holds the whole view."""

from playwright.sync_api import expect

from tests import samples
from tests.made_up_jobs import Job, compare
from tests.recording.test_verdicts import ON_FSDP, ON_FSDP_TP, NeverSummed, Summed
from tests.reports.page.conftest import choose, settled

VIEW = """() => [
  document.body.innerText, document.querySelector("#panel").open,
  [...document.querySelectorAll("select, input")].map((each) => [each.value, each.checked]),
]"""


def click(selector):
    return lambda page: page.locator(f"{selector} >> visible=true").first.click()


def select(label, value):
    return lambda page: choose(page, label, value)


def check_each_view(page, actions):
    """After each action, a reload gives the same view. At the end, so does the address in a new tab."""
    views = [page.evaluate(VIEW)]
    for action in actions:
        action(page)
        views.append(settled(page).evaluate(VIEW))
        assert views[-1] != views[-2], "the action changed nothing"
        page.reload()
        assert settled(page).evaluate(VIEW) == views[-1], page.url
    other = page.context.new_page()
    other.goto(page.url)
    assert settled(other).evaluate(VIEW) == views[-1]


def test_any_view_survives_a_reload(visit, mixed):
    actions = [
        click("#more-reasons"),
        click(".reason summary"),
        click(".finding summary"),
        click("#matrices summary"),
        select("Baseline", "ddp2-fsdp2"),
        click(".heat .layer button"),
        click(".heat [data-param]"),
        click("#heat-only"),
        lambda page: page.get_by_label("Names that contain").fill("up"),
        select("Shows the", "before"),
        select("Gradients", "trained mlp, first step, L2, fp32"),
        select("Status", "hang"),
        click(".finding[open] .chip"),
        click("#panel tbody a"),
        click("#panel-close"),
        select("Status", "skip"),
        click(".reason:not([open]) summary"),
        click(".reason[open] a.cases"),
    ]
    check_each_view(visit(mixed), actions)


def test_the_stack_of_a_crash_stays_open(visit):
    page = visit(samples.RELEASE, "#status=crash")
    check_each_view(page, [click(".finding .example a"), click("#panel summary")])


def test_the_views_of_a_recording_survive_a_reload(visit, tmp_path):
    compare(tmp_path, Job(), Summed(**ON_FSDP), NeverSummed(**ON_FSDP_TP), Job(**ON_FSDP, seed=1))
    page = visit(tmp_path / "report")
    expect(page.locator("#not-judged")).to_contain_text("1 skipped job3:")
    check_each_view(page, [select("Baseline", "job1"), click("#comparison a >> nth=-1")])


def test_a_link_keeps_the_filters_in_a_new_tab(visit, mixed):
    page = choose(visit(mixed), "Dtype", "bf16")
    with page.context.expect_page() as opened:
        page.locator(".finding a.cases:visible").first.click(modifiers=["Control"])
    expect(opened.value.locator("#panel")).to_be_visible()
    expect(opened.value.locator("#filter-dtype")).to_have_value("bf16")
    assert all("/bf16/" in text for text in opened.value.locator("#panel tbody th").all_inner_texts())


def test_the_parity_choice_stays_while_the_filters_leave_a_case_of_it(visit, mixed):
    page = visit(mixed)
    first = page.input_value("#parity-set")
    choose(choose(page, "Gradients", "planted basic, inf, fp32"), "Baseline", "fsdp2")
    choose(page, "Dtype", "fp32")
    assert [page.input_value(name) for name in ("#parity-set", "#parity-base")] == ["planted basic, inf, fp32", "fsdp2"]
    assert choose(page, "Norm", "2").input_value("#parity-set") == first


def test_back_gives_the_focus_back(visit, mixed):
    page = visit(mixed, "#impl=mine")
    cell = page.locator(".matrix a").nth(3)
    cell.press("Enter")
    settled(page).keyboard.press("Escape")
    settled(page).get_by_label("Norm", exact=True).focus()
    choose(page, "Norm", "2")
    page.locator("#filter-norm").blur()
    page.go_back()
    expect(page.locator("#filter-norm")).to_be_focused()
    page.go_back()
    expect(page.locator("#panel")).to_be_visible()
    page.go_back()
    expect(cell).to_be_focused()


def test_back_returns_to_the_place_in_a_long_list(visit, tmp_path):
    results = samples.write(tmp_path / "r.jsonl", [samples.result(f"case-{number:03}") for number in range(450)])
    page = visit(results, "#layout=fsdp2")
    page.get_by_role("button", name="Show more").click()
    link = page.get_by_role("link", name="case-333")
    link.scroll_into_view_if_needed()
    place = page.evaluate("panel.scrollTop")
    link.click()
    expect(page.locator("#panel-title")).to_contain_text("case-333")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("panel.scrollTop") == place > 5000
    page.reload()
    assert settled(page).evaluate("panel.scrollTop") == place


def test_a_typed_address_is_understood_or_said_to_be_ignored(visit, mixed):
    page = visit(mixed)
    ignored = [
        "norm=7",
        "status=constructor",
        "finding=99",
        "finding=x",
        "set=nothing",
        "baseline=tp9",
        "of=x",
        "nonsense",
    ]
    understood = {
        "layout=fsdp2": "fsdp2",
        "layout=fsdp2&p=L2&of=mine": "mine: fsdp2, L2",
        "case=parity/tp2/L2/fp32/basic": "parity/tp2/L2/fp32/basic",
        "case=nothing&listed=x": "nothing",
    }
    for address in [*ignored, *understood]:
        page.evaluate("address => { location.hash = address }", address)
        if address in understood:
            expect(page.locator("#panel-title")).to_have_text(understood[address])
        else:
            expect(page.locator("#address-trouble")).to_contain_text(f"nothing for {address},")
            expect(page.locator("#shown")).to_have_text("412 cases")
        assert not {"undefined", "NaN", "null"} & set(settled(page).inner_text("body").replace(":", " ").split())
