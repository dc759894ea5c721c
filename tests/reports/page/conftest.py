"""A real browser, which fails a test on any error, dialog or request of the page."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from clipcheck.reports import html, reading
from tests import made_up_results

NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER = os.environ.get("CLIPCHECK_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


def choose(page, label, value):
    page.get_by_label(label, exact=True).select_option(value)
    return settled(page)


@pytest.fixture(scope="package")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium on PATH, or its path in CLIPCHECK_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture(scope="package")
def mixed(tmp_path_factory):
    """The path of results with every status, known failures, advice, and layouts to compare."""
    return made_up_results.write_mixed(tmp_path_factory.mktemp("mixed") / "results.jsonl")


@pytest.fixture
def visit(browser, tmp_path):
    context, troubles = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]), []
    expect.set_options(timeout=30_000)

    def watch(page):
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda request: request.url.startswith("file:") or troubles.append(request))

    def open_page(results, address="", width=1280):
        (tmp_path / "report.html").write_text(html.render(reading.read([results])), encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((tmp_path / "report.html").as_uri() + address)
        return settled(page)

    context.on("page", watch)
    yield open_page
    context.close()
    assert troubles == []
