import json

import pytest
from support.console_lab import folder, prepare, present, snapshot
from support.harness import wait_until
from support.inspect_lab import data

ONLY_A = "tk.register_output('first', Step('a').out)"


@pytest.fixture
def computed(setup):
    prepare(setup)
    setup.manager()
    setup.config(ONLY_A)
    return setup


def test_gc_lists_unused_jobs_with_sizes_and_deletes_only_when_confirmed(computed):
    (folder(computed, "b") / "output/large").write_bytes(b"x" * 3 * 1024**2)
    before = snapshot(computed.path)
    for answers in (None, "n\n", "\n"):
        lines = computed.sis("gc", answers=answers).splitlines()
        assert f"work/lab/{folder(computed, 'c').name}  output result" in lines[0]
        assert lines[1].startswith("3.") and lines[1].split()[1:] == [f"work/lab/{folder(computed, 'b').name}"]
        assert lines[-1] == "Nothing was deleted."
    report = json.loads(computed.sis("gc", "--json", answers="y\n"))
    assert len(report["unused"]) == 2 and report["bytes"] > 3 * 1024**2 and report["deleted"] == []
    assert snapshot(computed.path) == before
    assert "Deleted 2 folders, 3." in computed.sis("gc", answers="y\n")
    assert present(computed) == ["a"]
    assert "Nothing can go" in computed.sis("gc")


def test_gc_spares_hidden_files_a_running_job_and_the_jobs_of_a_second_config(computed):
    others = ["work/.hidden/Old.123456789012/finished", "work/lab/.note", "work/notes.txt", "work/data/corpus"]
    for name in others:
        computed.write(name)
    computed.write(
        "second.py", "from lab import *\ndef py(): print('noise'); tk.register_output('b', chain(*'ab')[1].out)"
    )
    computed.write("third.py", "from lab import *\ndef py(): tk.register_output('y', chain(*'xy')[1].out)")
    computed.write("block-y")
    manager = computed.start_manager("third.py")
    wait_until(lambda: "y" in computed.runs())
    unused = f"work/lab/{folder(computed, 'c').name}"
    report = data(computed, "gc", "--yes", "config.py", "second.py")
    assert report["deleted"] == [unused] and len(report["kept"]) == 2
    assert present(computed) == ["a", "b", "x", "y"] and all((computed / name).exists() for name in others)
    computed.write("go")
    manager.wait()


def test_gc_spares_a_job_that_was_started_while_its_question_stood(setup):
    prepare(setup)
    setup.sis("console", "-s", "-c", "tk.setup_job_directory(tk.find_job('first')[0])")
    setup.write("other.py", "from lab import *\ndef py(): tk.register_output('z', Step('z').out)")
    answer_late = "until [ -e answer ]; do sleep 0.05; done; echo y"
    gc = setup.start("-c", f'({answer_late}) | "$0" gc other.py', *setup.sis_command, command=["sh"])
    wait_until(lambda: "Delete them?" in gc.output)
    setup.write("block-a")
    setup.start_manager()
    wait_until(setup.runs)
    setup.write("answer")
    assert "Deleted 0 folders" in gc.wait() and present(setup) == ["a"]


@pytest.mark.parametrize("config", ["1 / 0", "pass"])
def test_gc_deletes_nothing_if_a_config_is_broken_or_empty(computed, config):
    computed.config(config)
    computed.sis("gc", "--yes", status=1)
    assert present(computed) == ["a", "b", "c"]


def test_gc_keeps_the_jobs_that_an_async_config_or_a_callback_adds(setup):
    prepare(setup)
    config = """
        from lab import *

        def later(path):
            tk.register_output("c", Step("c", path).out)

        async def py():
            await tk.async_run(Step("a").out)
            tk.register_callback(later, Step("b").out)
    """
    setup.write("config.py", config)
    setup.manager()
    assert setup.sis("gc", "--yes").startswith("Nothing can go")
    assert "affected directories: 0" in setup.sis("shortcut", "clean_unused", answers="y\ny\n")
    assert present(setup) == ["a", "b", "c"]


def test_a_launched_run_is_in_no_config_but_stays_until_it_is_launched_from_scratch(setup):
    prepare(setup)
    setup.write("train.py", "print('trained')")
    setup.sis("launch", "--name", "big", "train.py")
    setup.sis("launch", "--name", "big", "--again", "train.py")
    assert "is kept: `sis launch` started it" in setup.sis("gc", "--yes")
    setup.sis("shortcut", "clean_unused", answers="y\ny\n")
    assert list(setup.job("TrainingJob").parent.iterdir()) == [setup.job("TrainingJob")]
    assert "trained" in setup.sis("logs", "big")
    assert "launching it again continues it" in setup.sis("why", "big", status=1)


def test_gc_deletes_nothing_if_one_of_several_configs_has_no_job(computed):
    computed.write("second.py", "from lab import *\ndef other(): tk.register_output('b', chain(*'ab')[1].out)")
    assert "second.py has no job" in computed.sis("gc", "--yes", "config.py", "second.py", status=1)
    assert present(computed) == ["a", "b", "c"]


def test_gc_spares_a_job_that_joined_the_graph_after_that_was_read(computed):
    grows = f"marker = '{computed / 'grown'}'; names = 'ab' if os.path.exists(marker) else 'a'; open(marker, 'w')"
    computed.config(f"import os; {grows}; tk.register_output('last', chain(*names)[-1].out)")
    assert "Deleted 1 folder" in computed.sis("gc", "--yes") and present(computed) == ["a", "b"]
