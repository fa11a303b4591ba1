"""Notifications of jobs that Slurm runs, to a receiver on the head node."""

import contextlib
import signal

import pytest
from contracts.engine_contract import steps
from support.harness import wait_until
from support.receivers import SECRET, Webhook

HEAD = "10.77.0.100"


@pytest.mark.slow
def test_a_failure_is_told_once_with_a_manager_and_with_none_and_the_url_is_written_nowhere(site):
    action = "wait_for('go'); self.sh('printenv; ls /no/rows')"
    steps(site, f'tk.register_output("a.out", Step("a", action={action!r}).add_alias("a").out)')
    with contextlib.closing(Webhook(HEAD)) as hook:
        site.settings(f"NOTIFY = [{hook.url!r}]")
        manager = site.start_manager()
        wait_until(site.runs)
        manager.process.send_signal(signal.SIGHUP)  # its terminal is closed
        manager.wait(None)
        site.write("go")
        wait_until(lambda: hook.messages and not site.queue(states="PENDING,RUNNING,COMPLETING"))
        outputs = [manager.output, site.manager(status=1)]
        assert hook.titles == ["a failed"]

        site.sis("retry", "a")
        outputs += [site.sis("plan", "--all"), site.manager(status=1), site.manager(status=1)]
        assert hook.titles == ["a failed"] * 2
    of_worker, of_manager = (message["message"] for message in hook.messages)
    assert "exited with status 2: ls: cannot access" in of_worker and "$ sis logs work/" in of_worker
    assert "exited with status 2: ls: cannot access" in of_manager and "It blocks the output a.out." in of_manager
    holders = [file.name for file in site.path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert holders == ["settings.py"] and SECRET not in "".join(outputs)
