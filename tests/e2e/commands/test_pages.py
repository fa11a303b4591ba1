"""The page, as a plain HTTP client gets it."""

import re
import shutil
import signal
import socket

import psutil
import pytest
from support import training_lab
from support.console_lab import CHAIN, folder, prepare, snapshot
from support.harness import wait_until
from support.web_lab import Client

CONFIG = """
done, running = chain("<script>done", "running")
done.add_alias("<img>").set_vis_name("<u>")
tk.register_output("result", Watchful(running.out).out)
"""
RECIPE = """
import threading

class Watchful(Step):
    def update(self):
        self.check()

    def path_available(self, path):
        self.check()
        return super().path_available(path)

    def check(self):
        if threading.current_thread() is not threading.main_thread():
            note("a hook ran in another thread")

    def run(self):
        write(self.out)
"""


def start(setup):
    prepare(setup, CONFIG, RECIPE)
    setup.write("block-running")
    manager = setup.start_manager("--http", 0)
    client = Client(manager)
    wait_until(lambda: "running" in setup.runs() and "running 1" in client.text("/"))
    return manager, client


def hide_the_extra(setup):
    setup.write("hidden/sitecustomize.py", "import sys; sys.modules.update(waitress=None, pygraphviz=None)")
    setup.env["PYTHONPATH"] = str(setup / "hidden")


@pytest.mark.parametrize("has_extra", [True, False])
def test_the_managers_pages_show_states_arguments_and_logs_as_text(setup, has_extra):
    has_extra or hide_the_extra(setup)
    manager, client = start(setup)
    done = folder(setup, "<script>done").name
    assert done not in client.page("/") and done in client.page("/all") and done in client.page("/vis/")
    assert ('pip install ".[web]"' in client.text("/vis")) != has_extra
    info = client.page(f"/info/lab/{done}")
    assert "log of &lt;script&gt;done" in info and "&#x27;&lt;script&gt;done&#x27;" in info and "&lt;img&gt;" in info
    pages = client.crawl()
    assert sum(target.startswith("/info/") and "&" not in target for target in pages) == 3
    assert not re.search("<script>|<img>|<u>", "".join(pages.values()))
    setup.write("go")
    output = manager.wait()
    assert output.count(client.token) == 1 and "Traceback" not in output
    assert setup.runs() == ["<script>done", "running"]


@pytest.mark.parametrize("has_extra", [True, False])
def test_the_pages_are_on_loopback_and_a_request_without_the_token_gets_nothing(setup, has_extra):
    has_extra or hide_the_extra(setup)
    manager, client = start(setup)
    listening = [one.laddr for one in psutil.Process(manager.pid).net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", client.port)]
    for target in ("/", "/all", "/static/page.js", "/absent", "/?token=", "/?token=%C3%A4", client.target("/")[:-1]):
        status, text = client.request(target)
        assert status == 403 and text.startswith("This address has no valid token.") and client.token not in text
    assert client.request(client.target("/"), "POST") == (405, "")


def test_nothing_outside_the_setup_is_shown_and_nothing_inside_changes(setup, tmp_path):
    prepare(setup)
    setup.manager()
    secret, job = tmp_path / "secret", folder(setup, "a")
    secret.write_text("classified")
    for name in ("output/out", "engine/run.9"):
        (job / name).unlink(missing_ok=True)
        (job / name).symlink_to(secret)
    before = snapshot(setup.path)
    client = Client(setup.start("web"))
    up = "../" * len(job.parts)
    for path in (secret, "/settings.py", "/static/../_site.py", f"/static/{up}{secret}", f"/info/{up}{secret}", "/%ff"):
        status, text = client.request(client.target(str(path)))
        assert status == 404 and "classified" not in text
    for log in (secret, f"{up}{secret}", "output/out"):
        assert "log of a" in client.text(f"/info/lab/{job.name}?log={log}")
    assert "leads out of the setup" in client.text(f"/info/lab/{job.name}?log=engine/run.9")
    assert "classified" not in "".join(client.crawl().values())
    assert snapshot(setup.path) == before


def test_the_old_address_of_more_outputs_shows_them(setup):
    prepare(setup)
    setup.config("for n in range(12): tk.register_output(f'result{n}', Step('a').out)")
    client = Client(setup.start("web"))
    shown = [len(set(re.findall(r"result\d+", client.page(path)))) for path in ("/", "/?outputs=more")]
    assert shown == [10, 12]


def test_any_parameters_give_a_page(setup):
    prepare(setup)
    setup.manager()
    client = Client(setup.start("web"))
    for path in ("/", "/all", "/vis/", "/timeline", f"/info/lab/{folder(setup, 'a').name}"):
        for key in ("q", "state", "class", "group", "job", "open", "page", "hours", "lines", "log", "more"):
            for value in ("0", "-1", "9" * 5000, "%ff%00%22%3Cu%3E.1.%C2%B2"):
                assert "<u>" not in client.page(f"{path}?{key}={value}")


def test_sis_web_follows_the_work_directory_and_names_what_blocks_an_output(setup):
    prepare(setup, CHAIN + "tk.register_output('other', Step('d', tk.Path('absent.txt')).out)")
    setup.settings("JOB_AUTO_CLEANUP = True\nWAIT_PERIOD_JOB_CLEANUP = 0")
    client = Client(setup.start("web"))
    assert "0 of 4 jobs finished" in client.text("/") and f"input_missing {setup / 'absent.txt'}" in client.text("/")
    setup.write("fail-b")
    setup.manager(status=1)
    wait_until(lambda: "ValueError: as asked" in client.text("/"))
    assert "result blocked" in client.text("/")
    assert f"sis why {folder(setup, 'b').name}" in client.text(f"/info/lab/{folder(setup, 'b').name}")
    first = folder(setup, "a")
    setup.sis("shortcut", "clean_jobs")
    assert not (first / "log.run.1").exists()
    assert re.search("log of a .* Attempts .* succeeded", client.text(f"/info/lab/{first.name}"))
    shutil.rmtree(first)
    wait_until(lambda: "0 of 4 jobs finished" in client.text("/"))
    client.server.process.send_signal(signal.SIGINT)
    assert "Traceback" not in client.server.wait()


def test_restarts_usage_curves_and_the_evaluations_that_a_selection_waits_for_are_shown(setup):
    script = """
        if RUN == 0:
            save(10)
            sys.exit(3)
        wait_for("end")
    """
    training_lab.prepare(setup, "", script)
    config = """
        from sisyphus.jobs import Recovery, SelectBestJob, TrainingJob
        train = TrainingJob("train.py", recover=Recovery(after=0))
        scores = train.on_checkpoint(lambda step, path: Step("score", path).add_alias("score").out, name="dev")
        tk.register_output("best", SelectBestJob(scores).out_step)
    """
    prepare(setup, config)
    setup.settings("PLOGGING_INTERVAL = PLOGGING_UPDATE_FILE_PERIOD = 0.1")
    setup.write("block-score")
    client = Client(setup.start_manager("--http", 0))
    page = f"/info/sisyphus/jobs/{wait_until(lambda: setup.jobs('TrainingJob'))[0].name}"
    wait_until(lambda: re.search(r"restarted: .*status 3.*step 10.* memory \(GB\)", client.text(page)))
    assert 'class="restart tone-failed"' in client.page("/timeline")
    wait_until(lambda: "score" in setup.runs())
    training_lab.release(setup, "end")
    wait_until(lambda: re.search(r"SelectBestJob\S+ waits for score Outputs", client.text("/")))


def test_a_finished_job_whose_input_was_edited_says_so(setup):
    prepare(setup, "tk.register_output('result', Step('a', tk.Path('corpus.txt')).out)")
    setup.write("corpus.txt", "old")
    setup.manager()
    client, name = Client(setup.start("web")), setup.job("Step").name
    assert "It is finished, but" not in client.text(f"/info/lab/{name}")
    setup.write("corpus.txt", "edited")
    assert re.search(f"corpus.txt has changed .* sis retry --fresh {name}", client.text(f"/info/lab/{name}"))


def test_the_ui_flag_says_why_a_pipe_gets_no_live_view(setup):
    prepare(setup)
    assert "--ui needs a terminal" in setup.manager("--ui")


def test_a_port_that_is_taken_is_reported_before_anything_runs(setup):
    prepare(setup)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = setup.manager("--http", taken.getsockname()[1], status=1)
    assert "cannot be used" in output and "Traceback" not in output and not setup.runs()


def test_saved_jobs_are_shown_until_ctrl_c_each_time_with_a_new_token(setup):
    prepare(setup)
    setup.manager()
    job, tokens = folder(setup, "b"), set()
    for _ in range(2):
        server = setup.start("shortcut", "show_jobs_in_webserver", "--port", 0, "--job", job)
        client = Client(server)
        assert "finished 1" in client.text("/all") and "log of b" in client.page(f"/info/lab/{job.name}")
        tokens.add(client.token)
        server.process.send_signal(signal.SIGINT)
        server.wait()
    assert len(tokens) == 2
