"""Which engine gets a task, and what is said if that engine may do less than the task asks."""

import json

from contracts.engine_contract import steps

NAMED = """
from sisyphus.engines import EngineSelector, LocalEngine

def named(name, cpus=2):
    return LocalEngine(cpus, env={"WHERE": name})
"""
HOOK_CHOOSES_SHORT = f"""{NAMED}
def engine():
    return EngineSelector({{"short": named("short", cpus=4), "long": named("long")}}, "long")

def check_engine_limits(rqmt, task):
    return rqmt | {{"engine": "short"}}
"""
TELLS_WHERE = "note(os.environ['WHERE'])"


def test_a_task_goes_to_the_engine_that_check_engine_limits_names(setup):
    setup.settings(HOOK_CHOOSES_SHORT)
    steps(setup, f'tk.register_output("a", Step("a", action={TELLS_WHERE!r}, rqmt={{"cpu": 4}}).out)')
    (planned,) = json.loads(setup.sis("plan", "--json"))["submissions"]
    assert planned["env"] == {"WHERE": "short"}
    setup.manager()
    assert setup.runs() == ["a", "short"]


def test_a_selector_asks_the_engine_that_the_hook_chose_for_a_tasks_state(setup):
    setup.settings(HOOK_CHOOSES_SHORT)
    steps(setup, 'tk.register_output("a", Step("a", action="wait_for(\'go\')").out)')
    state = setup.python("""
        from sisyphus import tk

        tk.config_manager.load_configs()
        (task,) = tk.sis_graph.jobs()[0]._sis_tasks()
        engine = tk.cached_engine()
        engine.start_engine()
        engine.submit(task)
        print(engine.task_state(task, 1), engine.engines["long"].task_state(task, 1))
    """)
    assert state == "running unknown\n"


def test_nested_selectors_tell_equal_keys_apart(setup):
    setup.settings(f"""{NAMED}
def engine():
    inner = EngineSelector({{"short": named("inner")}}, "short")
    return EngineSelector({{"short": named("outer"), "long": inner}}, "long")
""")
    steps(
        setup,
        f"""
        first = Step("mini", action={TELLS_WHERE!r}, mini_task=True)
        tk.register_output("a", Step("plain", first.out, action={TELLS_WHERE!r}).out)
        """,
    )
    setup.manager()
    assert setup.runs() == ["mini", "outer", "plain", "inner"]


def test_a_queued_worker_that_names_only_the_inner_key_finds_its_engine(setup):
    setup.settings(f"""{NAMED}
def engine():
    inner = EngineSelector({{"gpu": named("inner")}}, "gpu")
    return EngineSelector({{"short": named("outer"), "long": inner}}, "short")
""")
    steps(setup, f'tk.register_output("a", Step("a", action={TELLS_WHERE!r}).out)')
    setup.sis("manager", answers="s\nn\n")
    setup.sis("worker", "--engine", "gpu", setup.job("Step"), "run", 1)
    assert setup.runs() == ["a", "inner"]


def test_multi_node_slots_on_a_sites_own_engine_says_that_only_one_worker_runs(setup):
    setup.settings("""
        import subprocess
        from sisyphus.engine import EngineBase

        class SitesOwn(EngineBase):
            start_engine = stop_engine = reset_cache = lambda self: None
            get_default_rqmt = lambda self, task: {}
            get_task_id = lambda self, task_id: task_id
            task_state = lambda self, task, task_id: "unknown"

            def submit_call(self, call, logpath, rqmt, name, task_name, task_ids):
                subprocess.run([*call, "1", "--redirect_output"])
                return "own", None

        engine = SitesOwn
    """)
    steps(setup, 'tk.register_output("a", Step("a", rqmt={"multi_node_slots": 2}).out)')
    output = setup.manager()
    assert "multi_node_slots=2" in output and "on SitesOwn only one worker runs" in output
    assert setup.runs() == ["a"]
