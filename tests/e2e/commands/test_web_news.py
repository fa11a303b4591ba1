"""In a real browser, old news never looks live."""

# ruff: noqa: F811  # the fixtures are imported

import re
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect
from support.console_lab import CHAIN, folder, prepare
from support.harness import wait_until
from support.web_lab import Client, chromium, tab  # noqa: F401

GROWING = """
class Growing(Step):
    def run(self):
        for start in (0, 1000):
            print(*(f"line {n}" for n in range(start, start + 300)), sep="\\n", flush=True)
            wait_for(f"go-{start}")
"""


def test_a_managers_page_shows_edits_cleared_jobs_its_end_and_its_successor(setup, tab):
    prepare(setup)
    setup.write("block-c")
    setup.write("fail-c")
    manager = setup.start_manager("--http", 0)
    client = Client(manager)
    tab.goto(client.url("/all"))
    first, notices, pulse = tab.locator("tr", has=tab.get_by_text("first")), tab.locator("aside"), tab.locator("#pulse")
    expect(tab.locator(".tabs")).to_have_text("all 3running 1finished 2")
    expect(notices).to_have_text("")

    shutil.rmtree(folder(setup, "a"))
    setup.config(CHAIN + "# edited")
    expect(first.locator(".badge")).to_have_text("runnable")
    expect(notices).to_contain_text("takes first for finished")
    expect(notices).to_contain_text("config.py has changed since this manager started")

    first.locator(".dim").first.select_text()
    expect(pulse).to_have_text("paused")
    setup.write("go")
    manager.wait(status=1)
    expect(pulse).to_have_text("ended")
    expect(notices).to_contain_text("The manager has ended")
    expect(tab.locator("tr", has_text="ValueError: as asked").locator(".badge")).to_have_text("error")
    tab.evaluate("getSelection().empty(), refresh()")
    expect(pulse).to_have_text("ended")

    (setup / "go").unlink()
    successor = Client(setup.start_manager("-co", "--http", client.port))
    expect(notices).to_contain_text("has printed a new address. Open that one.")
    expect(pulse).to_have_text("offline")
    assert successor.request(client.target("/"))[0] == 403
    tab.reload()
    expect(tab.locator("body")).to_contain_text("prints a new address")


def test_a_failure_shows_its_cause_and_what_it_blocks_and_a_waiting_job_its_culprit(setup, tab):
    prepare(setup)
    setup.write("fail-a")
    setup.manager(status=1)
    tab.goto(Client(setup.start("web")).url("/"))
    blocked = tab.locator("section", has=tab.get_by_role("heading", name="Blocked"))
    expect(blocked.locator("td:last-child")).to_have_text(["blocked by first (error)"] * 2)
    expect(tab.locator("aside")).to_have_text("")  # a manager would not help
    said = re.compile(r"ValueError: as asked\s*It blocks 2 jobs and the output result\.")
    expect(tab.locator("section", has_text="Needs attention")).to_contain_text(said)
    blocked.get_by_role("link", name="first").last.click()
    expect(tab.locator("main .notice")).to_contain_text(said)


def test_sis_web_loads_an_edited_config_survives_a_broken_one_and_misses_a_manager(setup, tab):
    prepare(setup)
    client = Client(setup.start("web"))
    tab.goto(client.url("/"))
    heading, notices = tab.locator("h1"), tab.locator("aside")
    expect(notices).to_contain_text("No manager is running, so no further job starts. To go on: sis manager -r")

    setup.config(CHAIN + "raise ValueError('<b>half</b> written')")
    expect(notices).to_contain_text("ValueError: <b>half</b> written")
    expect(notices).to_contain_text("The config cannot be loaded now")
    expect(heading).to_have_text("0 of 3 jobs finished")

    setup.settings("half written")
    expect(notices).to_contain_text("The settings could not be loaded")

    setup.settings()
    setup.config(CHAIN + "tk.register_output('other', Step('d', c.out).out)")
    expect(heading).to_have_text("0 of 4 jobs finished")
    expect(notices).not_to_contain_text("config")
    assert client.request("/")[0] == 403 and not setup.runs()

    setup.write("block-a")
    setup.start_manager()
    expect(notices).to_have_text("")
    expect(tab.locator("#pulse")).to_have_text("live")
    client.server.kill()
    expect(notices).to_contain_text("The server has ended, or cannot be reached. This is how things stood at")


def test_a_growing_log_stays_while_one_reads_back_and_follows_at_its_end(setup, tab):
    prepare(setup, "tk.register_output('result', Growing('a').add_alias('growing').out)", GROWING)
    client = Client(setup.start_manager("--http", 0))
    tab.goto(client.url("/"))
    tab.get_by_role("link", name="growing", exact=True).click()
    log = tab.locator("pre.log")
    expect(log).to_contain_text("line 299")
    log.evaluate("log => log.scrollTo(0, 500)")
    expect(tab.locator("#pulse")).to_have_text("log paused")
    before = log.inner_text()

    setup.write("go-0")
    wait_until(lambda: "line 1299" in client.text(urlsplit(tab.url).path))
    tab.evaluate("refresh()")
    assert (log.inner_text(), log.evaluate("log => log.scrollTop")) == (before, 500)
    log.evaluate("log => log.scrollTo(0, log.scrollHeight)")
    expect(log).to_contain_text("line 1299")
    expect(tab.locator("#pulse")).to_have_text("live")
