"""Folders that are closed to the user, no hard links, and nowhere to print: each gets a message and no traceback."""

import os
import subprocess

import pytest
from support import training_lab
from support.harness import SIS, wait_until
from support.inspect_lab import lab, shared_lab
from support.ordinary_users import COLLEAGUE, OWNER, share, sis_as
from support.web_lab import Client

# Root is bound by a folder's mode like anyone else, once it gives up these rights.
PLAIN_SIS = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", SIS] if os.geteuid() == 0 else [SIS]
THEIRS = """
    from theirs import Theirs
    theirs = output(Theirs("theirs"))
"""
MINE = """
    output(Step("user", [theirs.out]))
    output(Step("mine"))
"""


def prepare(setup):
    lab(setup, THEIRS).write("recipe/theirs.py", "from lab import Step\nclass Theirs(Step): pass")
    setup.sis_command = PLAIN_SIS


@pytest.fixture
def chmod():
    """Opens the folders again afterwards, so that they can be removed."""
    changed = []
    yield lambda folder, mode: (changed.append(folder), folder.chmod(mode))
    for folder in changed:
        folder.chmod(0o755)


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    setup = shared_lab(tmp_path_factory, "pass")
    prepare(setup)
    setup.manager()
    setup.config(THEIRS + MINE)
    folder = setup.job("Theirs")
    folder.chmod(0)
    yield setup
    setup.end_processes()
    folder.chmod(0o755)


@pytest.mark.parametrize("which", ["its own", "its parent", "the target of its link"])
def test_a_job_whose_folder_cannot_be_read_is_not_run_again_and_others_go_on(setup, chmod, which):
    prepare(setup)
    setup.manager()
    folder = setup.job("Theirs")
    if "link" in which:
        (setup / "private").mkdir()
        folder.symlink_to(folder.rename(setup / "private" / folder.name))
    chmod({"its own": folder, "its parent": folder.parent}.get(which, setup / "private"), 0)
    setup.config(THEIRS + MINE)
    said = setup.manager("-co", status=1)
    assert "cannot be read: Permission denied" in said and "finished(1) inaccessible(1) waiting(1)" in said
    assert "Traceback" not in said and setup.runs() == ["theirs", "mine"]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["status"], 0),
        (["why", "user"], 0),
        (["table", "*"], 0),
        (["report"], 0),
        (["plan"], 1),
        (["logs", "theirs"], 1),
        (["stop", "--all"], 1),
        (["retry", "--all"], 1),
        (["retry", "--fresh", "theirs"], 1),
        (["console", "-s", "-c", "tk.print_graph(); tk.show(tk.find_jobs())"], 0),
        (["console", "-s", "-c", "tk.variables('theirs')"], 1),
    ],
    ids=str,
)
def test_each_command_names_a_folder_that_cannot_be_read(closed, words, status):
    said = closed.sis(*words, status=status)
    assert "cannot be read: Permission denied" in said and "with the mode d---------" in said
    assert "Traceback" not in said and "error " not in said


def test_every_page_is_served_beside_a_folder_that_cannot_be_read(closed):
    client = Client(closed.start("web"))
    client.page("/timeline")
    assert "inaccessible theirs" in client.text("/")
    assert "cannot be read" in client.text(f"/info/theirs/{closed.job('Theirs').name}")


def test_a_folder_that_may_only_be_read_is_left_as_it_is_and_others_go_on(setup, chmod):
    lab(setup, "for name in 'ab': output(Step(name, does='assert exists(\"mended\")'))")
    setup.sis_command = PLAIN_SIS
    setup.manager(status=1)
    setup.write("mended")
    folder = (setup / "alias/a").resolve()
    setup.sis("retry", "a")
    for path in (folder, folder / ".uphill", folder / ".uphill/run.1"):
        chmod(path, 0o555)
    assert "Nothing was changed" in setup.sis("retry", "b", "a", status=1)
    assert "cannot be written: Permission denied" in setup.sis("why", "a")
    assert "neither queued nor running" in setup.sis("stop", "a")
    setup.sis("retry", "b")
    said = setup.manager(status=1)
    assert "finished(1) inaccessible(1)" in said and "cannot be written" in said and "Traceback" not in said


def test_a_manager_does_not_wait_for_ever_for_a_lost_task_in_a_folder_that_it_may_not_write(setup, chmod):
    lab(setup, "output(Step('a', does='note(os.getpid()); wait_for(\"go\")'))", "HEARTBEAT_TIMEOUT = 1")
    setup.sis_command = PLAIN_SIS
    first = setup.start_manager()
    wait_until(lambda: setup.runs()[1:])
    first.kill()
    manager = setup.start_manager()
    wait_until(lambda: "running(1)" in manager.output)
    for path in (setup.job("Step"), setup.job("Step") / ".uphill/run.1"):
        chmod(path, 0o555)
    assert "a is not stopped" in setup.sis("stop", "a", status=1)
    setup.write("go")
    assert "inaccessible(1)" in manager.wait(1)


def test_the_checkpoints_of_a_training_that_cannot_be_read_stop_only_their_users(setup, chmod):
    training_lab.prepare(setup, "", "save(1)")
    config = """
        from sisyphus.jobs import TrainingJob
        train = TrainingJob("train.py")
        tk.register_output("out", train.out_dir)
    """
    lab(setup, config).manager()
    chmod(setup.job("TrainingJob"), 0)
    more = """
        tk.register_output("first", train.checkpoint(1))
        output(Step("best", [train.on_checkpoint(lambda step, path: Step("score", [path]).score)]))
        output(Step("mine"))
    """
    setup.config(config + more)
    setup.sis_command = PLAIN_SIS
    said = setup.manager(status=1) + setup.sis("status") + setup.sis("why", "best")
    assert "inaccessible" in said and "Traceback" not in said and "error" not in said and "input_missing" not in said
    assert setup.runs() == ["mine"]


@pytest.mark.root
def test_the_owner_of_a_private_folder_is_named(setup):
    lab(setup, "output(Step('a'))")
    share(setup.path)
    setup.manager(command=sis_as(COLLEAGUE, umask="077"))
    assert f"Ask {COLLEAGUE} to run `chmod -R g+rwX " in setup.manager(command=sis_as(OWNER), status=1)


def test_a_filesystem_without_hard_links_is_named(setup):
    as_on_fat = """
        import errno
        def _link(source, target):
            raise OSError(errno.EPERM, os.strerror(errno.EPERM), source, None, target)
        os.link = _link
    """
    said = lab(setup, "output(Step('a'))", as_on_fat).manager(status=1)
    assert "Its filesystem has no hard links. Make work a link" in said and "Traceback" not in said


def with_broken(setup, descriptor, how, *words):
    """Returns the exit status, and what came on the other one of stdout and stderr."""
    reader, writer = os.pipe()
    os.close(reader)
    target = {"closed": "&-", "full": "/dev/full", "unread": "&0"}[how]
    script = f'exec "$@" {descriptor}>{target} </dev/null'
    done = subprocess.run(
        ["sh", "-c", script, "-", SIS, *words], cwd=setup.path, stdin=writer, capture_output=True, text=True
    )
    os.close(writer)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("how", ["closed", "full", "unread"])
@pytest.mark.parametrize("descriptor", [1, 2])
def test_the_manager_and_its_workers_do_not_mind_a_broken_stream(setup, descriptor, how):
    prints = "for stream in (sys.stdout, sys.stderr): print('x' * 10000, file=stream, flush=True)"
    lab(setup, f"{prints}\noutput(Step('b', [Step('a', does={prints!r}).out]))")
    status, said = with_broken(setup, descriptor, how, "manager", "-r")
    assert (status, setup.runs()) == (0, ["a", "b"]) and "Traceback" not in said
    assert (setup / "alias/a/log.run.1").read_text().count("x" * 10000) == 2
    if descriptor == 2:
        status, said = with_broken(setup, descriptor, how, "status")
        assert status == 0 and said.endswith("finished(2)\n") and "xxx" not in said


@pytest.mark.parametrize("how", ["closed", "full", "unread"])
@pytest.mark.parametrize("words", [["status"], ["init", "new"], ["console", "-s", "-c", "print(1)"]], ids=str)
def test_an_answer_that_cannot_be_printed_fails_the_command(setup, words, how):
    status, said = with_broken(lab(setup, "pass"), 1, how, *words)
    if how == "unread":
        assert (status, said) == (141, "")
    else:
        assert status == 1 and "Stdout cannot be written" in said and len(said.splitlines()) == 1


@pytest.mark.parametrize("how", ["closed", "full", "unread"])
def test_a_worker_that_is_started_by_hand_does_not_mind_a_broken_stdout(setup, how):
    lab(setup, "output(Step('a'))").sis("manager", answers="s\nn\n")
    assert with_broken(setup, 1, how, "worker", setup.job("Step"), "run", "1") == (0, "")
    assert (setup.job("Step") / "finished.run.1").exists()
