"""The chat page, in headless Chromium."""

import base64
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.pictures import encoded, picture
from support.servers import eventually, serving_here
from vlmc.engine.detokenizer import Detokenizer

pytestmark = pytest.mark.slow

DELIVER = """([kind, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], kind));
  document.dispatchEvent(kind === "drop"
    ? new DragEvent("drop", { dataTransfer: transfer })
    : new ClipboardEvent("paste", { clipboardData: transfer }));
}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def server(zoo):
    with serving_here(zoo.artifact("llava"), context=200) as server:
        yield server


def deliver(page, kind, content):
    page.evaluate(DELIVER, [kind, base64.b64encode(content).decode()])


def ask(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def test_dropped_and_pasted_images_get_a_streamed_answer(browser, server, tmp_path):
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    images = [encoded(picture(160, 100, seed)) for seed in (1, 2)]
    deliver(page, "drop", images[0])
    deliver(page, "paste", images[1])
    ask(page, "Compare them.")
    expect(page.locator(".figures")).to_contain_text("first token", timeout=60_000)
    expected = server.say(*images, "Compare them.", max_tokens=None)
    assert page.locator(".assistant .text").text_content() == expected.lstrip(" \n\t\r\v\f")
    assert page.locator(".user img").count() == 2
    assert all(url.startswith((server.url, "data:")) for url in urls)
    page.screenshot(path=tmp_path / "page.png")


def test_output_is_text_and_stop_ends_the_request(browser, server, monkeypatch):
    markup, step = "<img src=x><b>bold</b>", server.engine.executor.step
    monkeypatch.setattr(Detokenizer, "add", lambda self, token: markup)
    page, clicked = browser.new_page(), []

    def held_after_one_token(runs):
        eventually(lambda: len(runs[0].tokens) > 1 or clicked)
        return step(runs)

    monkeypatch.setattr(server.engine.executor, "step", held_after_one_token)
    page.goto(server.url)
    ask(page, "Hello")
    expect(page.locator(".assistant .text")).to_have_text(markup, timeout=60_000)
    assert page.locator(".assistant img, .assistant b").count() == 0
    page.click("#stop")
    expect(page.locator(".figures")).to_have_text("stopped")
    eventually(lambda: server.metric('vlmc_requests_total{status="499"}') == 1)
    clicked.append(True)
    eventually(lambda: server.load() == (0, 0))


def test_a_refused_message_is_not_lost(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    deliver(page, "drop", b"%PDF-1.7")
    ask(page, "Read this.")
    expect(page.locator(".error")).to_contain_text("is a PDF", timeout=60_000)
    expect(page.locator("#prompt")).to_have_value("Read this.")
