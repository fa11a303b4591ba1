"""A job has one state wherever it is shown, and looking at it changes nothing."""

import re

from support.harness import wait_until
from support.inspect_lab import RECIPE, data, lab, snapshot, states
from support.web_lab import Client

CONSOLE = """
from sisyphus import tk
tk.config_manager.load_configs()
job = tk.get_job("one")
print("by status:", *(state for state, jobs in tk.sis_graph.get_jobs_by_status().items() if job in jobs))
print("found:", *(state for state in STATES if job in tk.find_jobs(state=state)))
tk.print_graph(job)
"""


def state_on(page):
    return re.search(r'</h1><span class="badge [^"]*">([^<]*)', page.page(f"/info/{page.job_id}"))[1]


def page_of(server, setup):
    page = Client(server)
    page.job_id = data(setup, "why", "one")["job"]
    return page


def seen_without_a_manager(setup):
    why, console = (
        data(setup, "why", "one"),
        setup.python(CONSOLE.replace("STATES", '"error hold runnable running".split()')),
    )
    return {
        "sis status": states(setup)["one"],
        "sis why": why["state"],
        "the cause in sis why": why["causes"][0]["state"],
        "sis graph": data(setup, "graph", "one")["nodes"][0]["state"],
        "get_jobs_by_status": re.search("by status: (.*)", console)[1],
        "find_jobs": re.search("found: (.*)", console)[1],
        "print_graph": re.search(r"work/lab/Step\.\w+ (\w+)", console)[1],
        "sis web": state_on(page_of(setup.start("web", "--port", "0"), setup)),
    }


def test_a_held_job_that_runs_is_running_everywhere(setup):
    lab(setup, """output(Step("one", does="wait_for('go')"))""")
    first = setup.start_manager()
    wait_until(setup.runs)
    first.kill()
    (setup.job("Step") / "hold").touch()

    manager = setup.start_manager("--http", "0")
    wait_until(lambda: "running: Job<" in manager.output)
    seen = seen_without_a_manager(setup) | {"the manager's page": state_on(page_of(manager, setup))}
    assert seen == dict.fromkeys(seen, "running")
    assert "hold" not in manager.output.replace(str(setup.path), "")
    setup.write("go")
    manager.wait()


def test_a_job_that_its_engine_refuses_is_an_error_everywhere(setup):
    config = """
    output(Step("one", rqmt={"gpu": 64}))
    output(Step("other", does="wait_for('go')"))
    """
    lab(setup, config)
    reason = data(setup, "why", "one")["causes"][0]["reason"]
    assert "is refused" in reason and states(setup) == {"one": "error", "other": "runnable"}

    manager = setup.start_manager("--http", "0")
    wait_until(lambda: "error: Job<" in manager.output and reason in manager.output)
    seen = seen_without_a_manager(setup) | {"the manager's page": state_on(page_of(manager, setup))}
    assert seen == dict.fromkeys(seen, "error")
    page = page_of(manager, setup)
    assert "To run it again" not in page.page(f"/info/{page.job_id}")
    assert "one cannot be submitted as it is" in setup.sis("retry", "one")
    setup.write("go")
    manager.wait(status=1)


def test_of_jobs_that_ask_alike_the_one_that_a_hook_makes_too_large_is_an_error(setup):
    hook = """
def check_engine_limits(current_rqmt, task):
    return current_rqmt | {"gpu": 64 if task._job.name == "b" else 0}
"""
    lab(setup, "for name in 'abc': output(Step(name))", hook)
    assert states(setup) == {"a": "runnable", "b": "error", "c": "runnable"}


def test_a_job_whose_engine_cannot_be_asked_from_here_is_runnable(setup):
    lab(setup, 'output(Step("one"))')
    setup.settings("""
        def engine():
            from sisyphus.engines import HostsEngine
            return HostsEngine(hosts=["localhost"], runner="pdsh")
    """)
    assert "runnable(1)" in setup.sis("status", env={"PATH": "/nonexistent"})


def test_why_names_a_later_task_that_would_be_refused(setup):
    greedy = """
class Greedy(Array):
    def tasks(self):
        yield Task("prepare")
        yield Task("run", args=[1], rqmt={"gpu": 64})
"""
    lab(setup, """output(Greedy(), "one")""").recipe(RECIPE + greedy)
    (cause,) = data(setup, "why", "one")["causes"]
    assert cause["state"] == "runnable" and "task 'run' is refused" in cause["reason"]


TELLING = """
class Telling(Step):
    def tasks(self):
        print("tasks were listed")
        yield Task("run", resume="run", update_rqmt=update_rqmt)

def update_rqmt(last_rqmt, last_usage):
    print("rqmt was updated")
    return last_rqmt
"""


def telling_lab(setup):
    lab(setup, """output(Telling("one", does="wait_for('go')"))""").recipe(RECIPE + TELLING)


def test_a_plan_lists_the_tasks_of_a_new_job_once(setup):
    telling_lab(setup)
    assert setup.sis("plan").count("tasks were listed") == 1


def test_the_state_of_an_interrupted_job_is_found_without_updating_its_rqmt(setup):
    telling_lab(setup)
    manager = setup.start_manager()
    wait_until(setup.runs)
    setup.sis("stop", "one")
    manager.wait(status=1)
    setup.sis("retry", "one")
    assert "rqmt was updated" in setup.sis("plan")
    assert "rqmt was updated" not in setup.sis("status")


def test_print_graph_lets_a_dynamic_job_add_its_inputs(setup):
    dynamic = """
class Dynamic(Step):
    def update(self):
        self.add_input(Step("added").out)
"""
    lab(setup, """output(Dynamic("one"))""").recipe(RECIPE + dynamic)
    printed = setup.python("from sisyphus import tk; tk.config_manager.load_configs(); tk.print_graph()")
    assert re.search(r"Dynamic\S+ waiting\n'- \S+Step\S+ runnable", printed)


TRAINING = """
from sisyphus.jobs import SelectBestJob, TrainingJob
train = TrainingJob("train.py").add_alias("train")
SelectBestJob(train.on_checkpoint(lambda step, path: Step(f"at {step}", [path]).score, name="dev"))
output(Step("one", [train.checkpoint(1), Step("done").out]))
"""
HALF_DONE = """
import pathlib
from sisyphus import tk
tk.config_manager.load_configs()
tk.run(tk.get_job("done"))
train = tk.get_job("train")
train._sis_setup_directory()
for step in (1, 2):
    (folder := pathlib.Path(train.checkpoint_dir, f"step-{step}")).mkdir()
    (folder / "weights").write_text("weights")
"""
QUERIES = """
from sisyphus import tk
tk.config_manager.load_configs()
train = tk.get_job("train")
print([train.checkpoint(1).available(), train.last_checkpoint.available(), str(train.checkpoint(2))[-6:]])
print(len(tk.sis_graph.jobs()), "jobs")
tk.sis_graph.get_jobs_by_status(), tk.sis_graph.active_targets, tk.find_jobs(state="waiting")
tk.print_graph(tk.get_job("one")), tk.show(train), [task.state(None) for task in train._sis_tasks()]
"""
READING = ["status", "why one", "logs done", "diff one done", "find .", "graph", "table *", "plan", "report"]


def test_no_reading_command_and_no_query_changes_the_setup(setup):
    lab(setup, TRAINING).write("train.py")
    setup.python(HALF_DONE)
    before = snapshot(setup)
    for command in READING:
        setup.sis(*command.split())
        assert snapshot(setup) == before, command
    assert "[True, False, 'step-2']\n5 jobs" in setup.python(QUERIES)
    assert snapshot(setup) == before
    assert len(Client(setup.start("web", "--port", "0")).crawl()) > 8
    assert snapshot(setup) == before
