"""Links, reports, callbacks and async configs."""

import os
import re

from support.harness import wait_until
from support.manager_recipe import folder, prepare, result


def links(setup):
    found = [path for name in ("alias", "output") for path in (setup / name).rglob("*") if path.is_symlink()]
    return {str(path.relative_to(setup.path)): (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in found}


def async_config(setup, body):
    setup.config(body)
    setup.write("config.py", "import asyncio\n" + (setup / "config.py").read_text().replace("def py", "async def py"))


def test_a_job_is_linked_under_each_subfolder_in_which_it_was_constructed(setup):
    config = """
    for gs.ALIAS_AND_OUTPUT_SUBDIR in ("one", "two/deep"):
        output("shared")
    output("own")
    gs.ALIAS_AND_OUTPUT_SUBDIR = "three"
    tk.register_output("file", tk.Path("settings.py", hash_overwrite="x"))
    tk.register_report("report", {})
    """
    prepare(setup, config)
    setup.manager()
    names = ["one/shared", "two/deep/shared", "two/deep/own"]
    assert set(links(setup)) == {"output/file", *(f"{kind}/{name}" for kind in ("alias", "output") for name in names)}
    assert os.readlink(setup / "output/one/shared") == f"{folder(setup, 'two/deep/shared')}/output/out"
    assert result(setup, "three/report") == "{}\n"


def test_correct_links_are_left_alone_and_others_are_mended(setup):
    prepare(setup, 'output("c", output("b", output("a").out).out)')
    setup.manager()
    before, logged = links(setup), (setup / "log/finished.log").read_text()
    setup.manager()
    assert (links(setup), (setup / "log/finished.log").read_text()) == (before, logged)
    (setup / "output/a").unlink()
    (setup / "alias/b").unlink()
    (setup / "alias/b").symlink_to("elsewhere")
    setup.manager()
    assert {name for name, stamp in links(setup).items() if stamp != before[name]} == {"output/a", "alias/b"}
    assert (setup / "alias/b/output/out").read_text() == "ab"


def test_a_new_job_runs_while_link_upkeep_is_slow(setup):
    slow_storage = """
    def _slowly(path, *args, _readlink=os.readlink, **options):
        import time
        if str(path).startswith("alias/") and not os.path.exists("fast"):
            time.sleep(0.5)
        return _readlink(path, *args, **options)
    os.readlink = _slowly
    """
    config = 'for n in range(1000): output("old").add_alias(f"many/{n}")\n'
    prepare(setup, config + 'output("second", output("first").out)', settings=slow_storage)
    manager = setup.start_manager()
    wait_until(lambda: "second" in setup.runs())
    assert len(links(setup)) < 1000
    setup.write("fast")
    manager.wait()
    assert len(links(setup)) == 1006


def test_finished_log_has_a_line_for_each_new_or_changed_output(setup):
    for name in "ab":
        prepare(setup, f'tk.register_output("out", Step("{name}").out)')
        setup.manager()
    stamp, finished = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d: ", r"Finished output: output/out \(-> work/lab/\S+/out\)\n"
    lines = f"{stamp}{finished}{stamp}Updated output: output/out\n{stamp}{finished}"
    assert re.fullmatch(lines, (setup / "log/finished.log").read_text())
    assert result(setup, "out") == "b"


def test_folders_can_be_renamed_and_finished_jobs_shared_with_a_team(setup):
    settings = 'WORK_DIR, ALIAS_DIR, OUTPUT_DIR, TEAM_SHARE_DIR, FINISHED_LOG = "w", "names", "results", "team", None'
    prepare(setup, 'output("a")', settings=settings)
    setup.manager()
    (shared,) = setup.path.glob("team/lab/Step.*")
    assert os.readlink(shared) == os.readlink(setup / "names/a") == str(setup / "w/lab" / shared.name)
    assert (setup / "results/a").read_text() == "a"
    assert not (setup / "log").exists()


def test_the_first_claim_to_a_name_wins_and_the_second_is_a_warning(setup):
    config = """
    first, second = Step("first", [Step("before").out]), Step("second")
    for job in (first, second):
        tk.register_output("out", job.add_alias("name").out)
    """
    prepare(setup, config)
    said = setup.manager()
    assert result(setup, "out") == (setup / "alias/name/output/out").read_text() == "beforefirst"
    assert "cannot have the alias" in said
    assert "only the first is linked" in said


def test_a_users_file_in_the_place_of_a_link_is_kept(setup):
    prepare(setup, 'output("a")')
    setup.write("output/a", "my notes")
    setup.write("alias/a/notes", "more notes")
    assert setup.manager().count("cannot be made") == 2
    assert (result(setup, "a"), (setup / "alias/a/notes").read_text()) == ("my notes", "more notes")


SCORE = """
class Score(Job):
    def __init__(self, value, gate="settings.py"):
        self.value, self.gate, self.out = value, gate, self.output_var("out")
    def run(self):
        wait_for(self.gate)
        self.out.set(self.value)
"""


def test_reports_are_written_before_and_after_their_values_exist(setup):
    config = """
    score = Score(7, "go").out
    tk.register_report("template", {"score": score}, template="score={score}")
    tk.register_report("sub/call", lambda: score.get() + 1, required=[score])
    tk.register_report("plain", {"n": 1}).update_values({"n": 2})
    """
    prepare(setup, config, SCORE)
    manager = setup.start_manager()
    wait_until((setup / "output/template").exists)
    assert result(setup, "template") == "score=None"
    setup.write("go")
    assert "WARNING" not in manager.wait()
    assert [result(setup, name) for name in ("template", "sub/call", "plain")] == ["score=7", "8", "{'n': 2}\n"]


def test_a_report_is_rewritten_at_its_frequency(setup):
    config = """
    tk.register_report("report", lambda: exists("news"), update_frequency=0.1)
    output("a", gate="go")
    """
    prepare(setup, config)
    manager = setup.start_manager()
    wait_until((setup / "output/report").exists)
    setup.write("news")
    wait_until(lambda: result(setup, "report") == "True")
    setup.write("go")
    manager.wait()


def test_a_report_that_cannot_be_written_fails_the_run(setup):
    prepare(setup, 'tk.register_report("report", {"score": Score(7).out}, template="{scroe}"); output("a")', SCORE)
    said = setup.manager(status=1)
    assert said.count("KeyError: 'scroe'") == 1
    assert "Not computed: report" in said
    assert "sisyphus/" not in said


def test_a_callback_runs_once_per_manager_and_may_add_jobs(setup):
    config = """
    def follow_up(score, label):
        note(f"{label} {score.get()}")
        output(f"best{score.get()}")
    tk.register_callback(follow_up, Score(7).out, label="called")
    """
    prepare(setup, config, SCORE)
    setup.manager()
    setup.manager()
    assert setup.runs() == ["called 7", "best7", "called 7"]
    assert sorted(links(setup)) == ["alias/best7", "output/best7"]


def test_a_callback_that_raises_fails_the_run_but_stops_nothing(setup):
    prepare(setup, 'a = output("a"); tk.register_callback(lambda path: 1 / 0, a.out); output("b", a.out)')
    assert "ZeroDivisionError" in setup.manager(status=1)
    assert result(setup, "b") == "ab"


def test_an_async_config_continues_with_the_results_it_awaited(setup):
    prepare(setup, "pass", SCORE)
    body = """
    async def branch(value):
        score = Score(value)
        await tk.async_run(score.out)
        await asyncio.sleep(0.01)
        score.add_alias(f"score{value}")
        return score.out.get()
    output(f"sum{sum(await tk.async_gather(branch(1), branch(2)))}")
    """
    async_config(setup, body)
    setup.manager()
    assert sorted(links(setup)) == ["alias/score1", "alias/score2", "alias/sum3", "output/sum3"]


def test_a_subfolder_given_late_to_a_linked_job_is_linked_while_the_manager_runs(setup):
    prepare(setup, "pass")
    body = """
    await tk.async_run(output("a").out)
    while not os.path.exists("output/a"):
        await asyncio.sleep(0.01)
    gs.ALIAS_AND_OUTPUT_SUBDIR = "late"
    output("b", output("a").out, gate="go")
    """
    async_config(setup, body)
    manager = setup.start_manager()
    wait_until(lambda: (setup / "output/late/a").exists() and (setup / "alias/late/a").exists())
    setup.write("go")
    manager.wait()


def test_an_async_config_that_awaits_a_failed_job_does_not_keep_the_manager_alive(setup):
    prepare(setup, "pass")
    async_config(setup, 'await tk.async_run(Step("a").out); note("went on")')
    setup.write("fail-a")
    assert "was destroyed" not in setup.manager(status=1)
    assert setup.runs() == ["a"]


def test_an_async_config_that_raises_later_fails_the_run(setup):
    prepare(setup, "pass")
    async_config(setup, 'await tk.async_run(Step("a").out); output("b"); 1 / 0')
    assert 'config.py", line 5' in setup.manager(status=1)
    assert setup.runs() == ["a", "b"]
