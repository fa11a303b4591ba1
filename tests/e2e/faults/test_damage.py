"""A damaged file is one job's trouble: it is named, the rest goes on, and no finished output changes."""

import json
import os
import re

from contracts.engine_contract import steps
from support.harness import wait_until
from support.inspect_lab import data
from support.web_lab import Client

OURS = [
    "arguments.json",
    "code.json",
    "sources.json",
    *(f"run.1/{kind}.1" for kind in ("intent", "claim", "verdict", "code")),
]
FILES = ["job.save", "info", "submit_log.run", "usage.run.1", *(f".uphill/{name}" for name in OURS)]
# The manager reads these, and writes the others anew.
MISSED = ("submit_log.run", "usage.run.1", "code.json", "intent.1", "claim.1", "verdict.1")
FIRST_RUN_IS_INTERRUPTED = "starts > 1 or sys.exit()"


def cut(file, share):
    content = file.read_bytes()
    file.write_bytes(content[: int(len(content) * share)])
    os.utime(file, (0, 0))


def make_newer(folder):
    for file in filter(lambda file: file.is_file(), (folder / ".uphill").rglob("*")):
        file.write_bytes(file.read_bytes().replace(b'{"format": 1', b'{"format": 2'))


def outputs(*folders):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for one in folders for file in one.glob("output/*")}


def test_cut_files_and_newer_formats_trouble_only_their_jobs(setup):
    setup.settings("STAGE_CODE = True\nMAX_SUBMIT_RETRIES = 0\nHEARTBEAT_TIMEOUT = 2")
    config = f"""
        for name in ("empty", "half", "newer"):
            tk.register_output(name, Step(name, action={FIRST_RUN_IS_INTERRUPTED!r}, resume="run").add_alias(name).out)
            done = Step("done " + name).add_alias("done " + name)
            tk.register_output("done " + name, done.out)
            if exists("later"):
                tk.register_output("user " + name, Step("user " + name, done.out).out)
    """
    steps(setup, config)
    setup.manager(status=1)
    alias = setup / "alias"
    for name, share in (("empty", 0), ("half", 0.5)):
        for file in [alias / job / file for job in (name, f"done {name}") for file in FILES]:
            cut(file, share)
        cut(alias / f"done {name}/.uphill/outputs.json", share)
    make_newer(alias / "newer")
    make_newer(alias / "done newer")
    setup.write("alias/newer/output/metrics.jsonl", '{"format": 2}')
    cut(setup.write("work/.uphill/checked.json", '{"format": 1}'), 0.5)
    finished, newer = outputs(*alias.glob("done *")), sorted((alias / "newer").rglob("*"))
    setup.write("later")
    setup.settings("STAGE_CODE = True\nHEARTBEAT_TIMEOUT = 2")

    states = {job["name"]: job for job in data(setup, "status")["jobs"]}
    assert states["newer"]["state"] == "error" and "Upgrade Uphill" in states["newer"]["reason"]
    assert {states[f"done {name}"]["state"] for name in ("empty", "half", "newer")} == {"finished"}
    for command in ("report", "plan", "why newer", "diff half newer"):
        assert "Traceback" not in setup.sis(*command.split(), status=int(command == "plan"))
    assert len(Client(setup.start("web", "--port", 0)).crawl()) > 9

    said = setup.manager(status=1)
    assert sorted(setup.runs()[6:]) == ["empty", "half", "user empty", "user half", "user newer"]
    assert "Not computed: newer\n" in said and "Traceback" not in said
    for name in MISSED:
        assert re.search(rf"{(alias / 'half').resolve().name}/\S*{name}: .* damaged", said), name
    assert json.loads((alias / "half/.uphill/code.json").read_text())["snapshot"]
    assert outputs(*alias.glob("done *")) == finished and sorted((alias / "newer").rglob("*")) == newer

    steps(setup, 'tk.register_output("new", Step("new").out)')
    assert re.search("arguments.json: .* damaged", setup.sis("diff", "new", (alias / "done half").resolve()))


def test_a_job_in_a_newer_format_keeps_no_other_from_being_stopped_or_deleted(setup):
    setup.settings("HEARTBEAT_TIMEOUT = 3")
    config = """
        for name in ("newer", "unclaimed", "healthy"):
            tk.register_output(name, Step(name, action="wait_for('go')", rqmt={"cpu": 0.5}).add_alias(name).out)
    """
    steps(setup, config)
    manager = setup.start_manager()
    wait_until(lambda: len(setup.runs()) == len(list(setup.path.glob("alias/*"))) == 3)
    manager.kill()
    intent = setup / "alias/newer/.uphill/run.1/intent.1"
    intent.write_text(intent.read_text().replace('"format": 1', '"format": 2'))
    (setup / "alias/unclaimed/.uphill/run.1/claim.1").write_text("")
    assert all(job["started"] > 0 for job in data(setup, "status")["jobs"] if job["state"] == "running")

    said = setup.sis("stop", "--all", status=1)
    assert "Stopped healthy." in said and "Stopped unclaimed." in said
    assert re.search("is not stopped: .*Upgrade Uphill", said)
    steps(setup, 'tk.register_output("other", Step("other").out)')
    setup.sis("gc", "--yes")
    assert (setup / "alias/newer").exists() and not (setup / "alias/healthy").exists()


def test_a_cut_archive_is_named_and_its_job_stays_finished(setup):
    steps(setup, 'tk.register_output("a", Step("a").out)')
    setup.manager()
    setup.sis("shortcut", "clean_jobs")
    cut(setup.job("Step") / "finished.tar.gz", 0.1)
    assert re.search("finished.tar.gz: .* damaged", setup.sis("logs", "a", status=1))
    setup.manager()
    assert setup.runs() == ["a"]
