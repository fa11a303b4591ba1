"""The page in a real browser, while Slurm runs the jobs."""

# ruff: noqa: F811  # the fixtures are imported

import re

import pytest
from contracts.engine_contract import steps
from playwright.sync_api import expect
from support.harness import wait_until
from support.slurm_site import cluster, restore
from support.web_lab import Client, chromium, tab  # noqa: F401


@pytest.mark.slow
@pytest.mark.disruptive
def test_a_requeued_job_shows_its_loss_and_slurms_reason_and_the_page_sees_the_managers_end(site, tab):
    action = "note(os.uname().nodename); starts > 1 or time.sleep(600)"
    rqmt = {"nodelist": ["node1"]}
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, resume="run", rqmt={rqmt!r}).out)')
    manager = site.start_manager("--http", 0)
    tab.goto(Client(manager).url("/all"))
    wait_until(lambda: len(site.runs()) == 2)
    expect(tab.locator("tr")).to_contain_text("on node1")

    cluster("kill-node", "node1")
    try:
        said = re.compile("its run on node1 was lost, so it is queued again, and waits: .*(NodeNotAvail|DOWN)")
        expect(tab.locator("tr")).to_contain_text(said, timeout=180_000)
        expect(tab.locator("tr .badge")).to_have_text("queue")
        for command in (["status"], ["why", "a"]):
            assert said.search(output := site.sis(*command, status=None)), output
    finally:
        restore("kill-node", "node1")
    manager.wait()
    expect(tab.locator("#pulse")).to_have_text("ended")
    expect(tab.locator("tr .badge")).to_have_text("finished")
    assert site.calls("sbatch") == 1
