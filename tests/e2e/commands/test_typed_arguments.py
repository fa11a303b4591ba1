"""No word on a command line is dropped, or taken for something else, in silence."""

import shutil

import pytest
from support.harness import Setup, is_alive, wait_until
from support.inspect_lab import data, lab, shared_lab, snapshot, states, stdout

FAILING = """
    for name in ("sweep/1", "sweep/2", "lr[1]", "lr1", "train.py"):
        output(Step(name, does="assert exists('mended')"))
    output(Step("done"), "script.py")
"""
WAITS = "note(os.getpid()); wait_for('go')"
FOUR_CPUS = "def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=4)\n"


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """For commands that change nothing."""
    setup = shared_lab(tmp_path_factory, FAILING)
    setup.manager(status=1)
    return setup


@pytest.fixture
def copy(failed, tmp_path):
    """As `cp -r` makes it: its links lead into the original."""
    shutil.copytree(failed.path, tmp_path / "copy", symlinks=True)
    return Setup(tmp_path / "copy")


def retried(setup, *words):
    return sorted(one["name"] for one in data(setup, "retry", *words)["retried"])


def test_stop_takes_several_names_and_patterns_and_does_nothing_if_one_is_wrong(setup):
    names = ("a", "sweep/1", "sweep/2", "spared")
    lab(setup, f"for name in {names}: output(Step(name, does={WAITS!r}))", FOUR_CPUS)
    setup.start_manager()
    wait_until(lambda: len(setup.runs()) == 8 and (setup / "alias/a").exists())
    assert "No job is named 'typo'" in setup.sis("stop", "alias/a", "typo", "config.py", status=1)
    assert all(is_alive(line) for line in setup.runs() if line.isdecimal())
    stopped = data(setup, "stop", "alias/a", "--signal", "TERM", "sweep/*", "a", "config.py")["stopped"]
    assert sorted(one["name"] for one in stopped) == ["a", "sweep/1", "sweep/2"]
    assert [name for name, state in states(setup).items() if state == "running"] == ["spared"]


def test_retry_takes_names_before_patterns_and_patterns_as_the_table_does(copy):
    assert retried(copy, "lr[1]", "train.py", "config.py") == ["lr[1]", "train.py"]
    assert retried(copy, "alias/sweep/?") == ["sweep/1", "sweep/2"]
    assert retried(copy, "^(lr1|done)$") == ["lr1"]


def test_fresh_and_reopen_take_several_jobs(copy):
    assert retried(copy, "--fresh", "sweep/*", "lr1") == ["lr1", "sweep/1", "sweep/2"]
    assert retried(copy, "--reopen", "done", "train.py") == ["done", "train.py"]


def test_no_job_is_reopened_if_one_of_them_cannot_be(setup):
    lab(setup, "for name in 'abc': output(Step(name))")
    setup.manager()
    linked = (setup / "alias/b").resolve()
    linked.symlink_to(linked.rename(setup / "elsewhere"))
    assert "b is a link" in setup.sis("retry", "--reopen", "a", "b", "c", status=1)
    assert set(states(setup).values()) == {"finished"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["retry", "lr1", "swee"], "No job is named 'swee'"),
        (["retry", "lr1", "x*"], "No job is named 'x*'"),
        (["retry", "lr1", "done"], "done is finished"),
        (["retry", "lr1", "confg.py"], "No job or config is named 'confg.py'"),
        (["stop", "--all", "lr1"], "not both"),
        (["logs", "alias/lr1", "alias/done"], "There is no config alias/done"),
        (["graph", "lr1", "done"], "no further job is expected"),
        (["logs", "lr1", "--name", "log.run.1", "--task", "other"], "has no such log"),
        (["shortcut", "clean_unused", "--load_used_path", "used", "config.py"], "would not be kept"),
    ],
)
def test_a_wrong_or_surplus_word_fails_and_changes_nothing(failed, words, message):
    before = snapshot(failed)
    assert message in failed.sis(*words, status=1)
    assert snapshot(failed) == before


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        (["logs", "alias/lr1", "config.py"], "config.py is not loaded"),
        (["logs", "alias/lr1", "-n", "1", "-n", "2"], "-n takes one value, so 2 replaces 1"),
        (["logs", "alias/lr1", "--list", "-f"], "--follow has no effect with --list"),
        (["graph", "--json", "--format", "dot"], "--format has no effect with --json"),
        (["console", "-s", "--skip_config", "config.py"], "config.py has no effect with --skip_config"),
        (["--config", "config.py", "init", "../new"], "--config config.py has no effect"),
        (["launch", "--env", "A=1", "--env", "A=2", "none.py"], "--env sets A more than once"),
        (["launch", "--rqmt", "mem=1", "--mem", "2", "none.py"], "--rqmt mem=1 has no effect with --mem"),
    ],
)
def test_an_argument_without_effect_is_named(failed, words, warning):
    assert warning in failed.sis(*words, status=int("launch" in words))


def test_an_output_that_is_a_python_file_is_a_job_and_is_not_run(failed):
    assert stdout(failed, "graph", "output/script.py") == stdout(failed, "graph", "script.py") != ""


def test_a_config_function_is_told_from_a_job_also_if_it_is_imported(copy):
    copy.write("recipe/exps/__init__.py", "from .first import *")
    copy.write("recipe/exps/first.py", "from config import py as main")
    assert retried(copy, "lr1", "exps.main") == ["lr1"]


def test_each_piece_of_code_runs_whatever_the_one_before_ends_with(setup):
    pieces = ("-c", "if False: pass  # a comment", "-c", "print('ran')")
    assert setup.sis("console", "--skip_config", "-s", *pieces) == "ran\n"


def test_links_in_a_copied_setup_never_lead_a_command_into_the_original(failed, copy):
    before = snapshot(failed)
    assert (copy / "alias/lr1").resolve().is_relative_to(failed.path)
    assert retried(copy, "alias/lr1") == ["lr1"]
    assert retried(copy, "--fresh", "output/script.py") == ["done"]
    copy.config("pass")
    for command in ("stop", "retry"):
        assert "not in this setup's work directory" in copy.sis(command, "alias/sweep/1", status=1)
    assert snapshot(failed) == before
