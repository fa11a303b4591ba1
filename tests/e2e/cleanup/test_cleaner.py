import pytest
from support.console_lab import CHAIN, folder, prepare, present, script, snapshot
from support.harness import wait_until

ONLY_A = "tk.register_output('result', Step('a').out)"
AGREE = "y\ny\n"  # to the sizes, and to the removal


@pytest.fixture
def computed(setup):
    prepare(setup)
    setup.manager()
    return setup


def link_elsewhere(job, tmp_path):
    real = job.rename(tmp_path / job.name)
    job.symlink_to(real)
    return real


def test_unused_jobs_are_listed_with_sizes_and_go_only_after_a_yes(computed):
    computed.config("tk.register_output('result', Step('other').out)")
    for mode, answers in [("remove", None), ("remove", "y\nn\n"), ("dryrun", AGREE)]:
        output = script(computed, f"tk.cleaner.cleanup_unused(mode={mode!r})", answers=answers)
        assert f"K  work/lab/{folder(computed, 'a').name} (alias first)" in output
        assert present(computed) == ["a", "b", "c"]
    computed.config(ONLY_A)
    output = script(computed, "tk.cleaner.cleanup_unused()", answers="n\ny\ny\n")
    assert output.index("List affected") < output.index("work/lab/Step.") < output.index("Delete directories? (y/n): ")
    assert [job.name for job in (computed / "work/lab").iterdir()] == [folder(computed, "a").name]


def test_only_job_folders_are_touched(computed, tmp_path):
    kept = [".uphill/Inbox.123456789012/note", "lab/.hidden", "notes.txt", "data.v2/corpus", "gone/.keep"]
    for name in [*kept, "gone/module/Old.123456789012/finished", "lab/Step.123456789012.cleared.0001/log.run.1"]:
        computed.write(f"work/{name}")
    (tmp_path / "theirs/Job.123456789012").mkdir(parents=True)
    (computed / "work/theirs").symlink_to(tmp_path / "theirs")
    assert "affected directories: 2" in script(computed, "tk.cleaner.cleanup_unused()", answers=AGREE)
    assert all((computed / "work" / name).exists() for name in [*kept, "theirs/Job.123456789012"])
    assert not list((computed / "work/gone/module").iterdir()) and not list(computed.path.glob("work/lab/*.cleared*"))
    script(computed, "tk.cleaner.remove_directories(['work/.uphill', 'work', '.', ''], 'All:', force=True)")
    assert (computed / "work" / kept[0]).exists() and present(computed) == ["a", "b", "c"]


def test_running_and_queued_jobs_and_their_inputs_are_never_removed(computed):
    computed.config("for name in 'xyz':\n    tk.register_output(name, Step(name, Step('a').out).out)")
    for name in "xyz":
        computed.write(f"block-{name}")
    manager = computed.start_manager()
    wait_until(lambda: len(computed.runs()) == 5 and len(list(computed.path.glob("work/lab/*/submit_log.run"))) == 6)
    computed.config("tk.register_output('result', Step('other').out)")
    output = script(computed, "tk.cleaner.cleanup_unused()", answers=AGREE)
    assert output.count("is kept") == 4
    assert present(computed) == ["a", "x", "y", "z"]
    computed.write("go")
    manager.wait()


def test_a_job_whose_worker_is_dead_can_be_removed(setup):
    prepare(setup)
    setup.write("block-a")
    setup.start_manager()
    wait_until(setup.runs)
    wait_until(lambda: setup.end_processes() or not setup.processes())
    script(setup, "tk.remove_job_and_descendants(Step('a'))", answers="y\n")
    assert present(setup) == []


def test_a_job_that_the_original_has_queued_is_kept(computed):
    computed.write("work/old/Queued.123456789012/submit_log.run", "([1], {'engine_name': 'slurm'})\n")
    computed.write("work/old/Lost.123456789012/submit_log.run", "([1], {'engine_name': 'slurm'})\n")
    computed.settings("""
        def engine():
            from sisyphus.engine import EngineBase
            class Cluster(EngineBase):
                def task_state(self, task, task_id):
                    return "queue" if task.task_name() == "old/Queued.123456789012.run" else "unknown"
            return Cluster()
    """)
    script(computed, "tk.cleaner.cleanup_unused()", answers=AGREE)
    assert [job.name for job in (computed / "work/old").iterdir()] == ["Queued.123456789012"]


def test_folders_that_the_graph_reaches_by_a_link_or_by_name_are_in_use(computed):
    a, b = folder(computed, "a"), folder(computed, "b")
    a.symlink_to(a.rename(a.with_name("Former.123456789012")))
    computed.config(f"tk.register_output('result', Step('d', [Step('a').out, tk.Path('{b}/output/out')]).out)")
    script(computed, "tk.cleaner.cleanup_unused()", answers=AGREE)
    assert present(computed) == ["a", "b"]


def test_a_config_without_outputs_does_not_empty_the_work_directory(computed):
    computed.config("pass")
    assert "No job is in use" in computed.sis("shortcut", "clean_unused", answers=AGREE, status=1)
    assert present(computed) == ["a", "b", "c"]


def test_filters_and_added_folders_narrow_the_search(computed):
    for name in ("kept/A", "other/A", "other/B"):
        computed.write(f"work/{name}.123456789012/finished")
    script(
        computed,
        """
        used = tk.cleaner.list_all_graph_directories()
        assert used == {job._sis_path(): -2 for job in chain(*"abc")} | {"work": -4, "work/lab": -4}
        used["work/kept"] = 1
        assert tk.cleaner.search_for_unused(used) == {"work/other/A.123456789012", "work/other/B.123456789012"}
        assert tk.cleaner.search_for_unused(used, filter_unused=["/B."]) == {"work/other/B.123456789012"}
        """,
    )


@pytest.mark.parametrize(
    "call",
    [
        "tk.remove_job_and_descendants(job)",
        "tk.remove_job_and_descendants(job, mode='move')",
        "tk.cleaner.remove_directories([job._sis_path() + '/'], 'Linked:')",
    ],
)
def test_removing_a_linked_job_removes_only_the_link(computed, tmp_path, call):
    job = folder(computed, "c")
    real = link_elsewhere(job, tmp_path)
    before = snapshot(real)
    assert "only the link" in script(computed, f"job = chain(*'abc')[-1]; {call}", answers=AGREE)
    assert not job.is_symlink() and not job.exists()
    assert snapshot(real) == before


def test_keep_values_spare_what_a_target_or_an_unfinished_job_needs(setup):
    config = """
        jobs = chain("low", "default", "high", "input", "open")
        target = Step("target")
        for job, value in zip([*jobs, target], [10, None, 80, 0, 0, 0]):
            job.keep_value(value)
        tk.register_output("open", jobs[-1].out)
        tk.register_output("target", target.out)
    """
    prepare(setup, config)
    setup.write("fail-open")
    setup.manager(status=1)
    script(
        setup,
        """
        codes = tk.cleaner.extract_keep_values_from_graph()
        jobs = chain("low", "default", "high", "input", "open")
        assert [codes[job._sis_path()] for job in jobs] == [10, -1, 80, -2, -3]
        tk.cleaner.cleanup_keep_value(50)
        """,
        answers=AGREE,
    )
    assert present(setup) == ["default", "high", "input", "open", "target"]
    setup.sis("s", "clean_by_keep_value", "--keep_value", 99, answers=AGREE)
    assert present(setup) == ["input", "open", "target"]


def test_of_several_saved_lines_the_most_protective_counts(setup):
    setup.write("used", "work/a b 10\nwork/a b -2\nwork/a b 90\n\nwork/c 70\nwork/c -1\nwork/d 10\nwork/d -1\n")
    setup.python("""
        from sisyphus import cleaner
        assert cleaner.load_used_paths("used") == {"work/a b": -2, "work/c": 70, "work/d": -1}
        cleaner.save_remove_list(cleaner.find_too_low_keep_value("used", 99, ["d", "a"]), "list")
        assert cleaner.load_remove_list("list") == {"work/d"}
    """)


def test_clean_unused_falls_back_on_the_default_config(computed):
    computed.config(ONLY_A)
    computed.sis("shortcut", "clean_unused", answers=AGREE)
    assert present(computed) == ["a"]


def test_several_configs_count_as_in_use_and_a_broken_one_stops_everything(computed):
    (computed / "config.py").unlink()
    computed.write("config/one.py", f"from lab import *\nnote(os.getpid())\ndef py(): {ONLY_A}")
    computed.write(
        "config/two.py", "from lab import *\nnote(os.getpid())\ntk.register_output('b', chain(*'ab')[1].out)"
    )
    computed.write("config/broken.py", "1 / 0")
    output = computed.sis("s", "clean_unused", "config/broken.py", "config/one.py", answers=AGREE, status=1)
    assert "Nothing was removed" in output and present(computed) == ["a", "b", "c"]
    computed.sis("s", "clean_unused", "config/two.py", "config/one.py", answers=AGREE)
    assert present(computed) == ["a", "b"]
    assert len(set(computed.runs()[3:])) == 2


def test_the_shortcut_can_go_step_by_step_and_move_instead_of_deleting(computed):
    computed.config(ONLY_A)
    unused = [folder(computed, name) for name in "bc"]
    computed.sis("s", "clean_unused", "--used_path", "it's used", "--only_find_used_paths", answers=AGREE)
    computed.config("1 / 0")
    loaded = ("s", "clean_unused", "--load_used_path", "it's used")
    computed.sis(*loaded, "--to_remove", "list", "--skip_remove", answers=AGREE)
    assert (computed / "list").read_text().split() == sorted(f"work/lab/{job.name}" for job in unused)
    assert present(computed) == ["a", "b", "c"]
    computed.sis(*loaded, "--mode", "move", answers=AGREE)
    assert present(computed) == ["a"]
    assert all(job.with_name(f"{job.name}..cleanup").is_dir() for job in unused)


@pytest.mark.parametrize("subject", ["b", "[b.out]", "b.out.get_path()", "b._sis_path()"])
def test_a_removed_job_takes_its_descendants_along_and_can_run_again(computed, subject):
    code = f"""
        a, b, c = chain(*"abc")
        assert c._sis_finished()
        tk.remove_job_and_descendants({subject})
        assert not c._sis_finished()
        tk.run(c)
    """
    script(computed, code, answers="y\n")
    assert computed.runs() == ["a", "b", "c", "b", "c"]


def test_descendants_stay_without_a_yes(computed):
    for mode, answers in [("remove", None), ("remove", "\n"), ("dryrun", "y\n")]:
        output = script(computed, f"tk.remove_job_and_descendants(Step('a'), {mode!r})", answers=answers)
        assert output.count("work/lab/Step.") == 3
    assert "no mode 'dry'" in script(
        computed, "tk.remove_job_and_descendants(Step('a'), 'dry')", answers="y\n", status=1
    )
    assert present(computed) == ["a", "b", "c"]


def test_nothing_is_removed_while_a_descendant_runs(setup):
    prepare(setup)
    setup.write("block-b")
    manager = setup.start_manager()
    wait_until(lambda: "b" in setup.runs())
    manager.kill()
    output = setup.sis("s", "remove_job_and_descendants", "--job", "first", answers="y\n", status=1)
    assert "queued or running" in output and present(setup) == ["a", "b"]


def test_the_shortcut_removes_the_users_of_an_outside_file(setup):
    setup.write("corpus.txt")
    prepare(setup, CHAIN + "tk.register_output('y', Step('y', Step('x', [a.out, tk.Path('corpus.txt')]).out).out)")
    setup.manager()
    setup.sis("s", "remove_job_and_descendants", "--path", "corpus", answers="y\n")
    assert present(setup) == ["a", "b", "c"]
