import gzip
import pickle

import pytest
from support.console_lab import folder, prepare, script, snapshot
from support.harness import wait_until


def test_importing_the_package_loads_no_manager_engine_or_extra(setup):
    setup.python("""
        import sys
        from sisyphus import *
        from sisyphus.http_server import object_to_html
        ours = "manager engines worker views cli _console cleaner".split()
        heavy = [f"sisyphus.{name}" for name in ours] + "IPython rich psutil torch http.server asyncio".split()
        assert not [name for name in heavy if name in sys.modules], sys.modules.keys() & heavy
    """)


def test_every_name_of_the_toolkit_can_be_loaded_and_pickled_by_its_public_name(setup):
    setup.python("""
        import pickle
        from sisyphus import tk
        from sisyphus.toolkit import *
        assert {"run", "cleaner", "migrate_graph"} <= set(dir(tk))
        assert b"sisyphus.toolkit" in pickle.dumps(find_job) and pickle.loads(pickle.dumps(find_job)) is tk.find_job
        assert cleaner.cleanup_unused.__doc__ and not hasattr(tk, "Task")
    """)


def test_dump_takes_a_name_with_or_without_a_folder(setup):
    setup.write("plain").write_bytes(pickle.dumps([3]))
    setup.python("""
        from sisyphus import tk
        tk.dump({"a": 1}, "bare")
        tk.dump([2], "new/folder/file")
        assert [tk.load_file(name) for name in ("bare", "new/folder/file", "plain")] == [{"a": 1}, [2], [3]]
        assert tk.zipped("bare") and tk.zipped(tk.Path("bare")) and not tk.zipped("plain")
    """)
    assert pickle.loads(gzip.decompress((setup / "bare").read_bytes())) == {"a": 1}


def test_a_function_keeps_its_name_inside_a_block(setup):
    setup.python("""
        from sisyphus import tk
        @tk.block()
        def train(): pass
        assert train.__name__ == "train"
    """)


def test_mktemp_gives_an_unused_name_and_removes_whatever_took_it(setup):
    setup.settings("TMP_PREFIX = os.path.abspath('scratch/t_')")
    (setup / "scratch").mkdir()
    output = setup.python(
        """
        import os
        from sisyphus import gs, tk
        with tk.mktemp() as name, tk.mktemp() as unused:
            assert name.startswith(gs.TMP_PREFIX) and name != unused and not os.path.exists(name)
            open(name, "w").close()
        with tk.mktemp() as name:
            os.makedirs(name + "/deep")
            raise KeyError("from the body")
        """,
        status=1,
    )
    assert "KeyError: 'from the body'" in output
    assert not list((setup / "scratch").iterdir())


def test_the_small_helpers_for_paths(setup):
    setup.python("""
        from sisyphus import gs, tk
        path = tk.Path("/data/x", cached=True)
        assert tk.is_path(path) and not tk.is_path("/data/x") and not tk.is_path(tk.Variable("v"))
        assert (tk.uncached_path(path), tk.uncached_path(7)) == ("/data/x", "7")
        assert tk.input_path(path) is path and tk.input_path("/data/x") == path
        assert tk.bundle_to_str([path, 2]) == "/data/x 2" and tk.bundle_to_str({"b", "c", "a"}) == "a b c"
        assert tk.cached_engine() is tk.cached_engine()
        assert not tk.running_in_manager() and not tk.running_in_worker()
    """)


def test_setup_path_finds_files_beside_a_recipe_and_hashes_them_without_the_setup(setup):
    setup.write("recipe/pkg/__init__.py")
    setup.python("""
        from sisyphus import gs, setup_path
        path = setup_path("pkg")("run.sh")
        assert path.get_path() == gs.BASE_DIR + "/recipe/pkg/run.sh" and path.hash_overwrite == (None, "pkg/run.sh")
    """)


@pytest.mark.parametrize(("cleaned", "file"), [(False, ""), (False, "job.save"), (True, ""), (True, "finished.tar.gz")])
def test_a_job_loads_from_its_folder_its_saved_file_or_its_archive(setup, cleaned, file):
    prepare(setup)
    setup.manager()
    if cleaned:
        setup.sis("shortcut", "clean_jobs")
    job = folder(setup, "b")
    assert (job / "job.save").exists() != cleaned
    output = setup.python(f"from sisyphus import tk; j = tk.load_job('{job}/{file}'); print(j.name, j.job_id(), j.out)")
    assert output.split() == ["b", f"lab/{job.name}", f"{job}/output/out"]


def test_object_to_html_renders_containers_and_escapes_text(setup):
    prepare(setup)
    setup.python("""
        from sisyphus.http_server import object_to_html as render
        from lab import *
        class Own:
            def html(self): return "<b>own</b>"
        class Plain:
            def __str__(self): return "<i>\\nsecond"
        job = Step("a")
        link = f'<a href="/info/{job.job_id()}">{job.job_id()}</a>'
        assert [render(x) for x in ("<a>", 1.5, None)] == ["'&lt;a&gt;'", "1.5", "None"]
        assert (render(job), render(job.out), render(tk.Path("/<x>"))) == (link, "out : " + link, "/&lt;x&gt;")
        assert (render(Own()), render(Plain())) == ("<b>own</b>", "&lt;i&gt;<br/>second")
        assert render({"b": [Own()], "a": {2, 1}}) == (
            "<table><tr><td>'a'</td><td><table><tr><td>1</td></tr><tr><td>2</td></tr></table></td></tr>"
            "<tr><td>'b'</td><td><table><tr><td><b>own</b></td></tr></table></td></tr></table>"
        )
        cycle = [{1: 0, "mixed": 0}]
        cycle.append(cycle)
        assert "..." in render(cycle)
    """)


STATES = """
held = Step("held")
held.hold()
done, failed, waiting = chain("done", "failed", "waiting")
jobs = [waiting, held, Step("running"), Step("lacking", tk.Path("/no/such/file")), Step("given", tk.Path(__file__))]
for job in jobs:
    tk.register_output(job.name, job.out)
if exists("later"):
    tk.register_output("new", Step("new").out)
"""


def test_the_states_of_jobs_and_tasks_can_be_read_beside_a_manager(setup):
    prepare(setup, STATES)
    for name in ("fail-failed", "block-running", "fail-given"):
        setup.write(name)
    manager = setup.start_manager()
    wait_until(lambda: "running" in setup.runs() and len(list(setup.path.glob("work/lab/*/error.run.1"))) == 2)
    setup.write("later")
    script(
        setup,
        """
        found = tk.sis_graph.get_jobs_by_status()
        names = {state: sorted(getattr(one, "name", one) for one in group) for state, group in found.items()}
        assert names == {
            "finished": ["done"], "error": ["failed", "given"], "waiting": ["lacking", "waiting"], "hold": ["held"],
            "running": ["running"], "runnable": ["new"],
            "input_missing": ["/no/such/file"], "input_path": [gs.BASE_DIR + "/config.py"],
        }, names
        assert "finished" not in tk.sis_graph.get_jobs_by_status(skip_finished=True)
        assert list(tk.sis_graph.get_jobs_by_status(nodes=[Step("new")])) == ["runnable"]
        for state in ("finished", "error", "running", "runnable"):
            (task,) = min(found[state])._sis_tasks()
            assert task.state(tk.cached_engine()) == task.state(None, 1) == state
        """,
    )
    setup.write("go")
    manager.wait(1)
    assert sorted(setup.runs()) == ["done", "failed", "given", "running"]


def test_reading_the_state_of_a_killed_task_changes_no_file(setup):
    prepare(setup)
    setup.write("block-a")
    setup.start_manager()
    wait_until(setup.runs)
    wait_until(lambda: setup.end_processes() or not setup.processes())
    before = snapshot(setup / "work")
    output = script(setup, "print(sorted(tk.sis_graph.get_jobs_by_status()))")
    assert "['interrupted_not_resumable', 'waiting']" in output
    assert snapshot(setup / "work") == before
