"""A plain client for the page, and a real browser."""

import html
import http.client
import os
import re
import shutil

import pytest

from support.harness import wait_until

_OUTAGE = re.compile("net::ERR|status of 403")  # the server has ended, or was started again


class Client:
    def __init__(self, server):
        def address():
            assert server.process.poll() is None, server.output
            return re.search(r"(http://127\.0\.0\.1:(\d+))/\?token=(\S+)\n", server.output)

        self.server = server
        self.origin, port, self.token = wait_until(address).groups()
        self.port = int(port)

    def target(self, path):
        return f"{path}{'&' if '?' in path else '?'}token={self.token}"

    def url(self, path):
        return self.origin + self.target(path)

    def request(self, target, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, target)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def page(self, path):
        status, text = self.request(self.target(path))
        assert status == 200, text
        return text

    def text(self, path):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.page(path).partition("<main>")[2])).split())

    def crawl(self):
        pages, todo = {}, [self.target("/")]
        while todo:
            if (target := todo.pop()) not in pages:
                status, pages[target] = self.request(target)
                assert status == 200, target
                todo += map(html.unescape, re.findall(r'(?:href|src)="([^"]*)"', pages[target]))
        return pages


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium: apt-get install chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    offline = ["--no-proxy-server", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program or "chromium", args=["--disable-gpu", *offline])
        yield browser
        browser.close()


@pytest.fixture
def tab(chromium):
    """Fails the test if a script raises, the page breaks its own policy, or it asks another host for anything."""
    page, faults = chromium.new_page(viewport={"width": 1280, "height": 800}), []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: line.type == "error" and not _OUTAGE.search(line.text) and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []
