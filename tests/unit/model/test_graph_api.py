"""The graph, blocks and `sisyphus.tools`, as recipes and maintenance scripts use them."""

import os
import pathlib
import subprocess

import pytest
from support.in_process import Step, echo, empty_model  # noqa: F401

import sisyphus
from sisyphus import Path, gs, tk, tools
from sisyphus.graph import graph


def chain():
    first = Step(Path("/in"))
    second = Step(first.out).add_alias("middle")
    third = Step(second.var)
    tk.register_output("end", third.out)
    return [first, second, third]


def test_the_graph_holds_only_what_a_target_needs():
    jobs = chain()
    Step(jobs[-1].out)
    assert graph is tk.sis_graph is tk.graph.graph
    assert set(graph.jobs()) == set(jobs)
    assert list(graph.jobs_sorted()) == list(graph.jobs_sorted(update_graph=False)) == jobs
    assert (graph.job_by_id(jobs[0].job_id()), graph.job_by_id("none")) == (jobs[0], None)
    assert (graph.find("middle", "job"), graph.find("/in", "path")[0]) == ([jobs[1]], Path("/in"))


def test_a_target_knows_what_it_needs():
    last = chain()[-1]
    target = graph.targets_dict["end"]
    assert (target._sis_path, target.required, target.required_full_list) == (last.out, {last.out}, [last.out])
    with pytest.raises(TypeError):
        tk.register_output("job", last)


def test_for_all_nodes_goes_either_way_and_can_prune():
    jobs, up, down = chain(), [], []
    assert graph.for_all_nodes(up.append, bottom_up=True) == {job.job_id() for job in jobs}
    graph.for_all_nodes(lambda job: down.append(job) or job is not jobs[1])
    assert (up, down) == (jobs, [jobs[2], jobs[1]])


def test_listing_jobs_runs_update_unless_told_not_to():
    class Growing(Step):
        def update(self):
            self.add_input(Step(1).out)

    tk.register_output("out", Growing().out)
    assert graph.jobs(update_graph=False) == [Growing()]
    assert set(graph.jobs()) == {Growing(), Step(1)}


def test_a_target_that_is_registered_again_is_one_target():
    for _ in range(2):
        tk.register_output("out", Step().out)
        tk.register_callback(echo, Step().out, [1])
        tk.register_report("report", lambda: "", required=[Step().out])
    assert len(graph.targets) == 3
    tk.register_callback(echo, Step().out, [2])
    tk.register_callback(lambda *_: None, Step().out, [2])
    tk.register_report("report", {"var": Step().var})
    assert len(graph.targets) == 6


def test_two_paths_under_one_name_are_a_warning_with_both_lines(caplog):
    tk.register_output("out", Step(1).out)
    gs.ALIAS_AND_OUTPUT_SUBDIR = "sub"
    tk.register_output("out", Step(2).out)
    assert not caplog.text
    tk.register_output("out", Step(3).out)
    assert caplog.text.count("test_graph_api.py:") == 2
    assert (len(graph.jobs()), graph.targets_dict["out"]._sis_path) == (3, Step(1).out)


def test_a_report_needs_what_is_required_until_its_values_are_replaced():
    report = tk.register_report("report", {"a": Step(1).var}, required=[Step(2).var])
    assert graph.jobs() == [Step(2)]
    report.update_values({"a": Step(3).var})
    assert report.required_full_list == [Step(3).var]


class OrderedSet(dict):
    def add(self, item):
        self[item] = None


def test_the_set_of_targets_can_be_replaced_by_an_ordered_one():
    graph._targets = OrderedSet()
    for name in "cab":
        tk.register_output(name, Step(name).out)
    assert [target.name for target in graph.targets] == list("cab")
    assert len(graph.jobs()) == 3


def test_a_tracer_that_replaces_the_hash_function_sees_every_level(monkeypatch):
    seen, untraced = [], sisyphus.hash.sis_hash_helper
    expected = untraced([{"key": (1,)}, Path("a")])
    for module in (sisyphus.hash, sisyphus.job_path):
        monkeypatch.setattr(module, "sis_hash_helper", lambda value: seen.append(value) or untraced(value))
    assert sisyphus.hash.sis_hash_helper([{"key": (1,)}, Path("a")]) == expected
    assert all(value in seen for value in ({"key": (1,)}, "key", 1, (None, "a")))
    assert sisyphus.hash._obj_type_qualname(OrderedSet()) == b"OrderedSet"


def test_blocks_collect_jobs_and_leave_their_ids_alone():
    outside = Step()
    tk.set_root_block("root")
    group = tk.sub_block("group")
    with group as nothing:
        assert (Step(), nothing) == (outside, None)
    Step(1)
    assert (group.name, group.children) == ("group", [outside])


def test_a_block_as_a_decorator_can_memoise():
    @tk.block(cache=True)
    def build(x):
        return [x]

    assert build({"a": 1}) is build({"a": 1}) is not build({"a": 2})


def test_a_block_as_a_decorator_keeps_the_functions_name():
    assert tk.block()(echo).__name__ == "echo"


def test_sh_formats_and_runs_a_strict_bash():
    assert tools.sh("echo {a} {b} {{}}", True, sis_replace={"a": 1, "b": 1}, b=2) == "1 2 {}\n"
    assert tools.sh("echo a >&2", capture_output=True, include_stderr=True) == "a\n"
    assert tools.sh("false | echo $UNSET_NAME", pipefail=False) is None
    for command in ("false | true", "echo $UNSET_NAME", "false; true"):
        with pytest.raises(subprocess.CalledProcessError):
            tools.sh(command)


def test_sh_returns_text_for_any_accepted_status():
    assert tools.sh("echo a; exit 3", capture_output=True, except_return_codes=[3]) == "a\n"


def test_extract_paths_skips_keys_and_private_names_and_survives_cycles():
    holder = tk.Object()
    holder.me, holder.path, holder._sis_hidden = holder, Path("found"), Path("hidden")
    assert tools.extract_paths({Path("key"): [holder, Step(Path("behind")).out]}) == {
        holder.path,
        Step(Path("behind")).out,
    }


def test_cache_result_memoises_until_told_otherwise():
    calls = []
    count = tools.cache_result(3600, "again", "forget")(lambda x, **_: calls.append(x) or len(calls))
    assert [count(1), count(1), count(2), count(1, again=True), count(1, forget=True), count(1)] == [
        1,
        1,
        2,
        3,
        None,
        4,
    ]


def test_small_helpers():
    assert (tools.try_get(Path("/a")), tools.try_get({}), tools.str_to_GB("1024K")) == ("/a", {}, 1 / 1024)
    assert tools.functools.partial(tools.str_to_hours, "0:45:00")() == 0.75
    gs.SIS_HASH = lambda value: "fixed"
    assert Step().job_id().endswith("Step.fixed")


def test_a_tree_is_mirrored_with_hard_links():
    os.makedirs("source/sub")
    with tools.execute_in_dir("source/sub"):
        pathlib.Path("file").touch()
    tools.hardlink_or_copy("source", "mirror")
    assert os.path.samefile("source/sub/file", "mirror/sub/file")
