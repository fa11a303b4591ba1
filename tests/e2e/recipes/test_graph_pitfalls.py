"""Ways in which ids and big graphs go wrong."""

import json
import re

import pytest

RECIPE = """
import enum, functools, pathlib

class Colour(enum.Enum):
    RED = 1

class Slotted:
    __slots__ = ("slot", "__dict__")

    def __init__(self, slot, attribute):
        self.slot, self.attribute = slot, attribute

    def method(self):
        pass

def double(x):
    return 2 * x

def make(n):
    def inner():
        return n
    return inner

class Step(Job):
    def __init__(self, x=None):
        self.out = self.output_path("out")
        self.var = self.output_var("var")

    def run(self):
        write(self.out)

class Train(Step):
    def __init__(self, rate, mem_rqmt):
        super().__init__()
        self.mem_rqmt = mem_rqmt

    @classmethod
    def hash(cls, kwargs):
        del kwargs["mem_rqmt"]
        return super().hash(kwargs)
"""


@pytest.fixture
def setup(setup):
    setup.recipe(RECIPE)
    return setup


def run(setup, code, **options):
    return setup.python(f"import sisyphus; from lab import *\n{code}", **options)


def plan(setup, status=0):
    """What the manager says before it is told not to start."""
    return setup.sis("manager", answers="n\n", status=status)


def warnings(output):
    return [line for line in output.splitlines() if "WARNING" in line]


def test_enums_pathlib_paths_and_sets_have_the_originals_id(setup):
    output = run(setup, "print(Step([Colour.RED, pathlib.PurePosixPath('/a'), {'x', 'y', 3}]).job_id())")
    assert output == "lab/Step.2M2Mqhqffj4b\n"


def test_partials_bound_methods_and_slots_are_told_apart(setup):
    values = """[
        functools.partial(double, 1), functools.partial(double, 2), max, min,
        Slotted(1, 1).method, Slotted(2, 1).method, Slotted(1, 1), Slotted(1, 2), Slotted(2, 1),
    ]"""
    assert run(setup, f"print(len({{Step(value).job_id() for value in {values}}}))") == "9\n"


def test_two_closures_share_the_originals_id_and_that_is_reported(setup):
    setup.config("""
        first = Step(make(1))
        assert Step(make(1)) is first
        assert Step(make(2)) is first
        tk.register_output("out", first.out)
    """)
    (warning,) = [line for line in warnings(plan(setup)) if "different arguments" in line]
    assert re.search(r"config.py:7: .* the same job lab/Step.JfBmfniqWeHa: .*make.<locals>.inner", warning)
    assert "more like it" not in warning


def test_a_closure_may_capture_what_cannot_be_hashed(setup):
    setup.config("""
        class Raises:
            def _sis_hash(self):
                raise RuntimeError
        Step(make(Raises()))
        Step(make(Raises()))
    """)
    assert "different arguments" not in setup.sis("manager", answers="c\n")


def test_a_lambda_is_refused_by_the_name_of_its_argument(setup):
    setup.config('Step({"hooks": [double, lambda: 1]})')
    assert "Step: argument x['hooks'][1] cannot be hashed: a lambda" in plan(setup, status=1)


@pytest.mark.parametrize("definition", ["def local(): pass", "class local: pass"])
def test_what_main_defines_is_refused_by_the_name_of_its_argument(setup, definition):
    output = run(setup, f"{definition}\nStep(local)", status=1)
    assert "argument x cannot be hashed: local is defined in __main__" in output


def test_a_key_that_hash_deletes_stays_in_our_record(setup):
    code = (
        "job = Train(0.1, mem_rqmt=8); job._sis_setup_directory(); print(job.job_id(), job._sis_kwargs, job.mem_rqmt)"
    )
    assert run(setup, code) == "lab/Train.Xj52WgNP3p7E {'rate': 0.1} 8\n"
    (record,) = setup.job("Train").glob(".uphill/arguments*")
    assert json.loads(record.read_text())["arguments"] == {"rate": "0.1", "mem_rqmt": "8"}


def test_a_new_argument_that_is_excluded_keeps_old_ids(setup):
    before = run(setup, "print(Step(1).job_id())")
    with_beam = '__sis_hash_exclude__ = {"beam": None}\n\n    def __init__(self, x=None, beam=None):'
    setup.recipe(RECIPE.replace("def __init__(self, x=None):", with_beam))
    same, other = run(setup, "print(Step(1).job_id(), Step(1, beam=4).job_id())").split()
    assert before.strip() == same != other


@pytest.mark.parametrize("file_too", [True, False])
def test_a_renamed_output_is_shown_before_anything_is_submitted(setup, file_too):
    setup.config('tk.register_output("out", Train({"data": Step().out}, 1).out)')
    setup.manager()
    setup.recipe(RECIPE.replace('output_path("out")', 'output_path("new")'))
    if file_too:
        (setup.job("Step") / "output/out").rename(setup.job("Step") / "output/new")
    assert re.search(r'its id is new; .*rate\["data"\]: lab/Step\S+/out -> lab/Step\S+/new', plan(setup))
    assert len(setup.jobs("Train")) == 1


def test_a_moved_function_is_shown_before_anything_is_submitted(setup):
    setup.config('tk.register_output("out", Step(double).out)')
    setup.manager()
    setup.write("recipe/moved.py", "def double(x):\n    return 2 * x")
    setup.config('from moved import double\ntk.register_output("out", Step(double).out)')
    assert f"its id is new; compared with {setup.job('Step').name}: x: lab.double -> moved.double" in plan(setup)


@pytest.mark.parametrize("text", ["str(Step().out)", "['--in=' + Step().out.get_path()]"])
def test_a_path_passed_as_text_is_a_warning(setup, text):
    setup.config(f'tk.register_output("out", Step({text}).out)')
    (warning,) = warnings(plan(setup))
    assert re.search(r"config.py:4: Step takes an output of lab/Step.\w+ as a string.* absolute path", warning)


def test_the_warning_also_comes_in_a_setup_below_a_folder_called_work(setup):
    assert "as a string" in run(setup, "gs.BASE_DIR = '/work/asr/output/setup'; Step(str(Step().out))")


def test_text_beside_a_real_path_of_the_same_job_is_no_mistake(setup):
    assert run(setup, "Step([Step()._sis_path('output') + '/part.$(TASK)', Step().out])") == ""


def test_an_unset_variable_gives_its_backup_with_a_warning_or_raises(setup):
    job_id = run(setup, "print(Step().job_id())").strip()
    setup.config('assert Step().var.get() is None\ntk.Variable("bare", Step()).get()')
    output = plan(setup, status=1)
    assert f"config.py:4: Variable 'var' gives its backup None, because {job_id} has not set it" in output
    assert f"Variable 'bare' has no value, because {job_id} has not set it" in output


LAYERS = """
    layer = []
    for _ in range(40):
        layer = [Step((side, layer)).out for side in "ab"]
    tk.register_output("out", Step(layer).out)
"""
CHAIN = """
    last = Step()
    for _ in range(4999):
        last = Step(last.out)
    tk.register_output("out", last.out)
"""
# A path_available of its own, so that each look at an input can be counted.
COUNT_LOOKS = """
    import atexit, collections
    looks = collections.Counter()
    Step.path_available = lambda job, path: looks.update([job]) or job._sis_finished()
    atexit.register(lambda: note(max(looks.values())))
"""


@pytest.mark.parametrize(
    ("graph", "counts"), [(LAYERS, "(2) waiting(79)"), (CHAIN, "(1) waiting(4999)")], ids=["layers", "chain"]
)
@pytest.mark.parametrize("counted", [False, True])
def test_the_manager_plans_a_deep_graph_with_a_few_looks_per_job(setup, graph, counts, counted):
    setup.config(COUNT_LOOKS * counted + graph)
    assert f"runnable{counts}" in plan(setup)
    assert [int(looks) <= 4 for looks in setup.runs()] == [True] * counted


@pytest.mark.parametrize(("graph", "size"), [(LAYERS, 81), (CHAIN, 5000)], ids=["layers", "chain"])
def test_graph_queries_visit_each_job_once(setup, graph, size):
    setup.config(graph)
    code = """
tk.config_manager.load_configs()
graph, up, down = tk.sis_graph, [], []
graph.for_all_nodes(up.append, bottom_up=True)
graph.for_all_nodes(down.append)
by_state = graph.get_jobs_by_status()
print(len(up), len(down), len(list(graph.jobs_sorted())), sum(map(len, by_state.values())), up[-1]._sis_runnable())
"""
    assert run(setup, code) == f"{size} {size} {size} {size} False\n"


def jobs_saved_in(setup, folder):
    return int(run(setup, f"tk.load_job({str(folder)!r}); print(len(sisyphus.job.created_jobs))"))


def test_a_saved_job_does_not_hold_its_ancestors(setup):
    setup.config(f"""{CHAIN}
    (path,) = last._sis_inputs
    before = path.creator, last._sis_kwargs["x"].creator, last.job_id()
    last._sis_setup_directory()
    assert (path.creator, last._sis_kwargs["x"].creator, Step(path).job_id()) == before
    assert path.creator is not None and last.out.creator is last
    """)
    assert "waiting(4999)" in plan(setup)
    assert jobs_saved_in(setup, setup.job("Step")) == 1
    assert (setup.job("Step") / "job.save").stat().st_size < 2000


def test_the_manager_saves_no_ancestor_through_overwrites_or_blocks(setup):
    setup.config("""
        with tk.block("all"):
            last = Step()
            for _ in range(3):
                last = Step(tk.Path("out", last, hash_overwrite=(last, "name")))
                last.group = tk.sub_block("group")
        tk.register_output("out", last.out)
    """)
    setup.manager()
    assert [jobs_saved_in(setup, folder) for folder in setup.jobs("Step")] == [1] * 4
