"""Notifications, against servers on loopback."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import training_lab
from support.harness import is_alive, wait_until
from support.receivers import SECRET, MailServer, Webhook, free_port

from sisyphus.notifications.messages import Message

RECIPE = """
import os, time
from sisyphus import Job, Task, gs

class Step(Job):
    def __init__(self, name, after=None):
        self.name, self.out = name, self.output_path("out")

    def tasks(self):
        yield Task("run")

    def run(self):
        print("hello from", self.name, os.environ, gs.ENVIRONMENT_SETTINGS, gs.GLOBAL_SETTINGS_FILE_CONTENT)
        print("working")
        open(f"{gs.BASE_DIR}/started.{self.name}", "w").close()
        while f"wait.{self.name}" in os.listdir(gs.BASE_DIR):
            time.sleep(0.02)
        if "bug" in os.listdir(gs.BASE_DIR):
            raise ValueError(open(f"{gs.BASE_DIR}/bug").read() or "no rows")
        open(self.out.get_path(), "w").close()
"""
CONFIG = """
from sisyphus import tk
from recipe.steps import Step

def py():
    for name in {names!r}:
        job = Step(name)
        job.add_alias(name)
        tk.register_output(f"{{name}}.out", Step(f"after-{{name}}", job.out).out)
"""
HOSTILE = "<!channel> @channel <b>bold</b> *star* [link](http://127.0.0.1/) ```"


@pytest.fixture
def hook():
    with contextlib.closing(Webhook()) as server:
        yield server


def prepare(setup, *urls, names="a", settings="", bug=True):
    setup.write("recipe/steps.py", RECIPE)
    setup.write("config.py", CONFIG.format(names=names))
    setup.settings(f"NOTIFY = {list(urls)!r}\n{settings}")
    if bug:
        setup.write("bug")


def senders(setup):
    found = []
    for process in setup.processes():
        with contextlib.suppress(psutil.Error):
            if "notifications.sender" in " ".join(process.cmdline()):
                found.append(process)
    return found


def assert_no_secret(setup, *outputs):
    files = [file for file in (setup / "work").rglob("*") if file.is_file()]
    assert files and not [file for file in files if SECRET.encode() in file.read_bytes()]
    assert SECRET not in "".join(outputs)


def fail_without_a_manager(setup, **options):
    hold = setup.write("wait.a")
    manager = setup.start_manager(**options)
    wait_until((setup / "started.a").exists)
    manager.kill()
    hold.unlink()
    wait_until((setup.job("Step") / "error.run.1").exists)


def test_each_failure_and_the_end_are_told_once(setup, hook):
    prepare(setup, hook.url)
    outputs = [setup.manager(status=1), setup.manager(status=1)]
    assert hook.titles == ["a failed"]
    for part in ("a failed: ValueError: no rows", "blocks 1 job and the output a.out", "$ sis retry ", "  working"):
        assert part in hook.messages[0]["message"]
    setup.sis("retry", "a")
    setup.manager(status=1)
    (setup / "bug").unlink()
    setup.sis("retry", "a")
    outputs += [setup.manager(), setup.manager(), setup.sis("plan", "--all")]
    assert hook.titles == ["a failed", "a failed", "all outputs done"]
    assert_no_secret(setup, *outputs)


def test_a_burst_under_two_managers_is_one_digest(setup, hook):
    prepare(setup, hook.url, names="abcd")
    for manager in [setup.start_manager(), setup.start_manager()]:
        manager.wait(1)
    assert hook.titles == ["4 jobs failed"]
    assert hook.messages[0]["message"].count(" failed: ValueError: no rows") == 4


@pytest.mark.slow
def test_two_managers_tell_of_the_end_once_and_of_a_new_run_again(setup, hook):
    prepare(setup, hook.url, names="ab", bug=False)
    for manager in [setup.start_manager(), setup.start_manager()]:
        manager.wait(0)
    assert hook.titles == ["all outputs done"]
    setup.sis("retry", "--fresh", "a")
    setup.manager()
    assert hook.titles == ["all outputs done"] * 2


def test_the_past_is_not_told(setup, hook):
    prepare(setup)
    setup.manager(status=1)
    assert not (setup / "work/.uphill/notifications").exists()
    prepare(setup, hook.url)
    setup.manager(status=1)
    assert hook.requests == 0


def test_without_a_manager_the_worker_tells(setup, hook):
    prepare(setup, hook.url, settings="NOTIFY_DELAY = 0")
    fail_without_a_manager(setup)
    wait_until(lambda: hook.titles and not senders(setup))
    assert "$ sis logs work/" in hook.messages[0]["message"]
    setup.manager(status=1)
    assert hook.titles == ["a failed"]


def test_a_manager_whose_terminal_is_closed_sends_what_it_has_gathered(setup, hook):
    prepare(setup, hook.url, names="ab", settings="NOTIFY_DELAY = 3600")
    setup.write("wait.b")
    manager = setup.start_manager()
    wait_until(lambda: "ValueError: no rows" in manager.output)
    manager.process.send_signal(signal.SIGHUP)
    manager.wait(128 + signal.SIGHUP)
    assert wait_until(lambda: hook.titles) == ["a failed"]


def test_the_next_manager_tells_what_a_worker_could_not(setup, hook):
    prepare(setup, hook.url, settings="if 'worker' in sys.argv:\n    NOTIFY = []")
    fail_without_a_manager(setup)
    setup.manager(status=1)
    assert hook.titles == ["a failed"]


def test_a_receiver_that_fails_gets_it_later_and_spoils_nothing_for_others(setup, hook):
    with contextlib.closing(Webhook()) as other:
        prepare(setup, hook.url, f"json://127.0.0.1:{free_port()}/{SECRET}", other.url, bug=False)
        hook.status = 503
        output = setup.sis("--log_level", "10", "manager", "-r")
        assert "NOTIFY[0]: the receiver (JSON) answered with HTTP status 503" in output
        assert "NOTIFY[1]: the receiver (JSON) cannot be reached" in output
        hook.status = 200
        assert_no_secret(setup, output, setup.manager())
        assert hook.titles == other.titles == ["all outputs done"]


def test_a_receiver_that_hangs_holds_up_nothing_and_a_killed_sender_is_replaced(setup, hook):
    prepare(setup, hook.url, names="ab", settings="NOTIFY_DELAY = 0")
    hold = setup.write("wait.b")
    hook.answers.clear()
    manager = setup.start_manager()
    wait_until(lambda: hook.requests and (setup / "started.b").exists())
    (setup / "bug").unlink()
    hold.unlink()
    assert "NOTIFY[0] is slow to answer" in manager.wait(1)
    assert (setup / "output/b.out").exists()
    hanging = senders(setup)
    assert hanging
    for process in hanging:
        assert SECRET not in " ".join(process.cmdline())
        process.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in hanging))
    hook.answers.set()
    setup.manager(status=1)
    assert hook.titles == ["a failed"]


def test_a_restart_and_a_standstill_are_told_if_wanted(setup, hook):
    script = "assert RUN, 'first run'\nruntime.report_progress(3, 9)\nwait_for('go')"
    training_lab.prepare(setup, "recover=Recovery(retries=1, after=0)", script)
    wishes = "NOTIFY_ON = ['restarted', 'stuck']\nNOTIFY_DELAY = 0\nNOTIFY_STUCK_AFTER = 1"
    setup.settings(f"NOTIFY = {hook.url!r}\n{wishes}")
    manager = setup.start_manager()

    def count(text):
        return sum(message["message"].count(text) for message in hook.messages)

    wait_until(lambda: count("it has stayed at step 3 for"))
    training_lab.release(setup, "go")
    manager.wait(0)
    assert count("restarted: rank 0 exited with status 1: AssertionError: first run") == 1
    assert (count("stayed at step 3"), count("outputs are done")) == (1, 0)


def test_a_worker_without_a_manager_tells_of_a_restart_while_the_training_goes_on(setup, hook):
    script = "tell()\nwait_for('crash')\nassert RUN, 'first run'\nforever()"
    training_lab.prepare(setup, "recover=Recovery(retries=1, after=0)", script)
    setup.settings(f"NOTIFY = {hook.url!r}\nNOTIFY_ON = ['restarted']\nNOTIFY_DELAY = 0")
    manager = setup.start_manager()
    training_lab.told(setup, "0.0")
    manager.kill()
    training_lab.release(setup, "crash")
    training_lab.told(setup, "1.0")
    assert "AssertionError: first run" in wait_until(lambda: hook.messages)[0]["message"]


def test_the_variable_is_in_no_batch_script(setup):
    engine = "def engine():\n    from sisyphus.engines import SonOfGridEngine\n    return SonOfGridEngine({})"
    prepare(setup, settings=engine)
    plan = setup.sis("plan", "--all", env={"SIS_NOTIFY": f"json://127.0.0.1:1/{SECRET}"})
    assert "export SIS_NOTIFY='[]'" in plan and SECRET not in plan


def test_a_long_wait_in_the_queue_is_told(setup, hook):
    wishes = "NOTIFY_ON = 'stuck'\nNOTIFY_DELAY = 0\nNOTIFY_STUCK_AFTER = 0.5"
    prepare(setup, hook.url, names="abc", settings=wishes, bug=False)
    for name in "abc":
        setup.write(f"wait.{name}")
    setup.start_manager()
    wait_until(lambda: any("stuck: it has been queued for" in message["message"] for message in hook.messages))


def test_a_missing_input_that_ends_the_manager_is_a_failure(setup, hook):
    prepare(setup, hook.url)
    setup.write("config.py", CONFIG.format(names="a").replace("job.out)", "tk.Path('/no/such/input'))"))
    setup.manager(status=1)
    setup.manager(status=1)
    (message,) = hook.messages
    assert "/no/such/input does not exist" in message["message"]


def test_users_text_stays_text_in_mail_and_markdown(setup, hook):
    with contextlib.closing(MailServer()) as server:
        prepare(setup, server.url, f"{server.url}&format=html", f"mmost://{hook.address}/{SECRET}")
        setup.write("config.py", CONFIG.format(names="a").replace("add_alias(name)", "add_alias('@all <i>')"))
        setup.write("bug", HOSTILE)
        setup.manager(status=1)
    plain, html = sorted(server.mails, key=lambda mail: mail.is_multipart())
    assert plain.get_content_type() == "text/plain" and HOSTILE in plain.get_content()
    assert plain["Subject"] == "Uphill in setup: all i failed"
    assert "&lt;b&gt;bold" in html.get_body(["html"]).get_content()
    before, fenced, after = hook.messages[0]["text"].split("```")
    assert "@channel <b>bold</b> *star*" in fenced and "@" not in before + after


def test_users_text_stays_text_in_slack(hook, monkeypatch):
    from apprise.plugins.slack import NotifySlack, SlackMode

    from sisyphus.notifications.sender import deliver

    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://{hook.address}")
    url = "slack://T000/B000/XXXX"
    assert NotifySlack(**NotifySlack.parse_url(url)).mode == SlackMode.WEBHOOK  # the other modes have other addresses
    deliver(url, Message("title", HOSTILE, "failed"))
    (message,) = hook.messages
    assert message["mrkdwn"] is False and message["attachments"][0]["text"].startswith("&lt;!channel&gt;")


def test_the_variable_works_and_is_written_nowhere(setup, hook):
    prepare(setup, settings="CLEANUP_ENVIRONMENT = False")
    env = {"SIS_NOTIFY": hook.url}
    outputs = [setup.sis("doctor", env=env, status=None), setup.manager(status=1, env=env)]
    assert hook.titles == ["a failed"]
    assert_no_secret(setup, *outputs)


def test_the_doctor_sends_a_test_only_when_asked(setup, hook):
    prepare(setup, hook.url, f"json://127.0.0.1:{free_port()}/{SECRET}")
    assert "NOTIFY[1] is valid" in setup.sis("doctor") and hook.requests == 0
    output = setup.sis("doctor", "--notify", status=1)
    assert "NOTIFY[0] has taken a test" in output and "NOTIFY[1]: the receiver (JSON) cannot be reached" in output
    assert hook.titles == ["a test"] and SECRET not in output
    prepare(setup)
    assert "NOTIFY is empty" in setup.sis("doctor", "--notify", status=1)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ("NOTIFY = {URL: 1}", "NOTIFY is not a list of strings"),
        (f"NOTIFY = [URL, 'nosuch://{SECRET}']", "NOTIFY[1] cannot be used: Apprise does not understand it"),
        ("NOTIFY_ON = ['fail', URL]", "NOTIFY_ON has 'fail', which is unknown"),
        ("NOTIFY_STUCK_AFTER = '2h'", "NOTIFY_STUCK_AFTER is '2h'. Give a number of seconds"),
        ("sys.modules['apprise'] = None", "Install the extra `notify`"),
        (f"NOTIFY = ['json://127.0.0.1/{SECRET}'", "SyntaxError"),
    ],
)
def test_a_bad_setting_is_explained_before_anything_starts(setup, settings, error):
    prepare(setup, f"json://127.0.0.1:1/{SECRET}", settings=f"URL = NOTIFY[0]\n{settings}")
    output = setup.manager(status=1)
    assert error in output and SECRET not in output and not setup.submit_logs()


def test_nothing_of_it_is_loaded_by_a_manager_or_worker_until_it_is_needed(setup):
    code = "import sys, sisyphus.cli.manager, sisyphus.ui.terminal.session, sisyphus.worker.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=os.fspath(setup.path), text=True)
    assert "sisyphus.worker.conclusion" in modules and "notifi" not in modules and "apprise" not in modules
