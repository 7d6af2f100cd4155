"""The page at /, in headless Chromium. JAXINFER_SCREENSHOT names a file for its image."""

import os
import re
import shutil

import pytest

from serving import SMOLLM, Server

pytestmark = pytest.mark.slow

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page():
    from playwright.sync_api import expect, sync_playwright

    with Server(SMOLLM, "--api-key", "sesame") as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_page(
            viewport={"width": 1100, "height": 640}
        )
        expect.set_options(timeout=60_000)
        urls, errors = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        answer = page.locator(".answer").last

        def send(text):
            page.fill("#message", text)
            page.press("#message", "Enter")

        page.goto(server.url)
        expect(page.locator("#error")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Temperature").fill("0")
        expect(page.locator("#model")).to_have_text(SMOLLM)
        send("What is the capital of France?")
        expect(answer).to_have_text("The capital of France is Paris.")
        expect(page.locator("#context")).to_have_text(re.compile(r"[1-9]\d of 8192 tokens"))

        send("Write a long story about a lighthouse keeper.")
        expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        if path := os.environ.get("JAXINFER_SCREENSHOT"):
            page.screenshot(path=path)
        page.click("#stop")
        expect(page.locator("small")).to_have_text("Stopped.")
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") == 1

        page.click("#clear")
        send("word " * 9000)
        expect(page.locator("#error")).to_contain_text("prompt is too long")
        assert page.input_value("#message").startswith("word")
        page.get_by_label("Max tokens").fill("40")
        send("Write HTML for an <h2> heading that says Hello.")
        expect(answer).to_contain_text("<h")
        expect(page.locator("#send")).to_be_visible()
        assert page.locator(".answer *, article.user *").count() == 0
        assert (errors, [url for url in urls if not url.startswith(server.url)]) == ([], [])
