import re

import pytest
from support.console_lab import CHAIN, folder, prepare, present, script, snapshot
from support.harness import Setup

DIAMOND = """
a = Step("a", tk.Path("/no/such/file")).add_alias("first")
b = Step("b", a.out)
c = Step("c", {"key": [b.out]}).set_vis_name("third")
tk.register_output("result", Step("d", [b.out, c.out]).out)
"""


def without_hashes(text):
    return re.sub(r"(work/)?lab/Step\.\w{12}", "JOB", text)


def test_jobs_and_paths_are_found_by_a_part_of_their_names(setup):
    prepare(setup, DIAMOND)
    output = script(
        setup,
        """
        assert [[job.name for job in tk.find_job(text)] for text in ("irs", "third", "none")] == [["a"], ["c"], []]
        assert len(tk.find_job("lab/Step")) == 4 and tk.find_path("such") == [tk.Path("/no/such/file")]
        tk.job_info(tk.find_job("third")[0])
        """,
    )
    assert "0: Job<alias/first JOB>" in without_hashes(output)
    assert "Inputs:\n  source : JOB out\nOutputs:\n  out : out\n" in without_hashes(output)
    assert "Arguments:\n  name : c\n" in output


def test_print_graph_takes_a_job(setup):
    prepare(setup, DIAMOND)
    assert without_hashes(script(setup, "tk.print_graph(tk.sis_graph.find('third', 'job')[0])")).splitlines() == [
        "JOB waiting",
        "'- JOB/output/out waiting",
        "   '- JOB/output/out waiting",
        "      '- /no/such/file input_missing",
        "",
    ]


def test_print_graph_expands_a_shared_job_once_and_can_keep_to_one_branch(setup):
    prepare(setup, DIAMOND)
    whole = script(setup, "tk.print_graph()")
    assert (whole.count("waiting"), whole.count("/no/such/file"), whole.count("...")) == (5, 1, 1)
    branch = script(setup, "tk.print_graph(required_inputs=[tk.sis_graph.find('third', 'job')[0].out])")
    assert without_hashes(branch).split("\n")[:3] == ["JOB/output/out waiting", "'- JOB/output/out waiting", ""]


def test_compare_graph_leads_to_each_difference(setup):
    prepare(setup)
    script(
        setup,
        """
        def ends(first, second):
            return [trail[-1] for trail in tk.compare_graph(first, second)]
        old, new = chain("a", "b"), chain("x", "b")
        (trail,) = tk.compare_graph(old[1].out, new[1].out)
        assert trail[:2] == [(old[1].out, new[1].out), (old[1], new[1])] and (old[0], new[0]) in trail
        assert trail[-1] == ("a", "x")
        assert ends(old[1], old[1]) == []
        assert ends({"a": 1, "b": 2}, {"a": 1, "c": 2}) == [("b", None), (None, "c")]
        assert ends(1, "a") == [(int, str)] and ends({1, 2}, {1, 3}) == [(2, 3)]
        assert ends([1, 2], [1, 3, 4]) == [(None, 4), (2, 3)]
        assert ends(tk.Path("/a"), tk.Path("/b")) == [("/a", "/b")]
        left, right = tk.Object(), tk.Object()
        left.rate, right.rate = 0.1, 0.2
        assert ends(left, right) == [(0.1, 0.2)]
        """,
    )


def test_replace_graph_objects_rebuilds_what_depends_on_the_replaced(setup):
    prepare(
        setup,
        recipe="""
        class Many(Job):
            def __init__(self, first, *rest, mem=1, **more):
                self.mem = mem
            @classmethod
            def hash(cls, arguments):
                del arguments["mem"]
                return super().hash(arguments)
        """,
    )
    script(
        setup,
        """
        def build(name):
            holder = tk.Object()
            holder.path = chain(name, "b")[1].out.join_right("part")
            return Many(0, (holder,), mem=8, extra={Step(name).out})
        old = build("a")
        new = tk.replace_graph_objects(old, [(Step("a"), Step("x"))])
        assert new.mem == 8 and new is build("x") and new is not old
        assert tk.replace_graph_objects(old, replace_function=lambda v: "y" if v == "a" else v) is build("y")
        untouched = [old, {"k": 1}]
        assert tk.replace_graph_objects(untouched, [("absent", 1)]) is untouched
        """,
    )


def test_no_helper_recurses_over_a_long_chain(setup):
    prepare(setup, "tk.register_output('result', chain('a', *'b' * 1200)[-1].out)")
    script(
        setup,
        """
        import contextlib
        old, new = chain("a", *"b" * 1200)[-1], chain("x", *"b" * 1200)[-1]
        assert tk.replace_graph_objects(old, [("a", "x")]) is new
        assert [trail[-1] for trail in tk.compare_graph(old, new)] == [("a", "x")]
        with open("printed", "w") as file, contextlib.redirect_stdout(file):
            tk.print_graph()
            tk.export_graph()
            tk.remove_job_and_descendants(Step("a"), mode="dryrun")
        """,
    )
    assert (setup / "printed").read_text().count("lab/Step.") == 2 * 1201


@pytest.mark.parametrize("call", ["tk.reload_recipes()", "tk.reload_module(lab)"])
def test_a_reloaded_recipe_applies_to_the_jobs_that_exist(setup, call):
    prepare(setup)
    script(
        setup,
        f"""
        import lab
        write("recipe/lab.py", read("recipe/lab.py").replace("note(self.name)", "note('edited')") + "\\nNEW = 1")
        {call}
        assert lab.NEW and type(Step("a")) is lab.Step
        tk.run(Step("a"))
        """,
    )
    assert setup.runs() == ["edited"]


@pytest.fixture
def other(tmp_path):
    """A colleague's setup, in which a and b are finished and c has failed."""
    theirs = Setup(tmp_path / "other")
    prepare(theirs)
    theirs.write("fail-c")
    theirs.manager(status=1)
    yield theirs
    theirs.end_processes()


@pytest.mark.parametrize("mode", ["copy", "symlink", "hardlink"])
def test_only_finished_jobs_are_imported_and_then_do_not_run(setup, other, mode):
    prepare(setup)
    before = snapshot(other / "work")
    assert script(setup, "tk.import_work_directory('../other/work')").count("dryrun: ") == 2
    assert not (setup / "work").exists()
    script(setup, f"tk.import_work_directory(['../absent', '../other/work'], mode={mode!r})")
    assert present(setup) == ["a", "b"]
    assert folder(setup, "a").is_symlink() == (mode == "symlink")
    assert (folder(setup, "a") / "output/out").samefile(folder(other, "a") / "output/out") == (mode != "copy")
    setup.manager()
    assert setup.runs() == ["c"]
    assert {name: one for name, one in snapshot(other / "work").items() if "/.linked." not in name} == before


def test_the_shortcut_imports_by_alias_what_has_another_id(setup, other):
    prepare(setup, CHAIN.replace('"a"', '"renamed"'))
    setup.sis("shortcut", "import_from_dir", "--dir", other / "work")
    assert not present(setup)
    setup.sis("shortcut", "import_from_dir", "--dir", other / "alias", "--use_alias")
    assert setup.job("Step").readlink() == folder(other, "a")
    setup.manager()
    assert setup.runs() == ["b", "c"]


@pytest.mark.parametrize("mode", ["link", "copy", "move", "move_and_link", "hardlink_or_copy", "hardlink_or_link"])
def test_migrated_jobs_do_not_rerun_under_their_new_ids(setup, mode):
    prepare(setup)
    setup.manager()
    old = folder(setup, "a")
    script(setup, "tk.export_graph('graph.txt')")
    assert f"lab/{old.name} ['result', 'creator', 'source', 'creator', 'source', 'creator']\n" in (
        (setup / "graph.txt").read_text()
    )
    prepare(setup, CHAIN.replace('"a"', '"renamed"'))
    script(
        setup,
        f"""
        tk.migrate_graph("graph.txt")
        assert len(os.listdir("work/lab")) == 3
        tk.migrate_graph("graph.txt", mode={mode!r})
        """,
    )
    setup.manager()
    assert setup.runs() == ["a", "b", "c"]
    assert (old.exists(), old.is_symlink()) == (mode != "move", mode == "move_and_link")
    assert (setup / "alias/first/output/out").read_text() == "a"


def test_an_unknown_mode_is_refused(setup):
    prepare(setup)
    assert "Give one of: dryrun, copy" in script(setup, "tk.import_work_directory('.', mode='link')", status=1)
