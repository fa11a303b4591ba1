"""What a function job's id is made of, what its function is given, and what is refused."""

import collections
import dataclasses
import functools
import inspect
import pathlib
import pickle
import sys
import types

import numpy as np
import pytest
from support.in_process import Step, empty_model, forget_jobs  # noqa: F401

from sisyphus import gs, tk
from sisyphus.base.errors import UserError
from sisyphus.jobs import function_job

RECIPE = """
import numpy as np
from sisyphus import Job, tk
from sisyphus.jobs import function_job

MISSING, WEIGHTS = object(), np.ones(3)

@function_job
def evaluate(model, batch_size=1, scale=0.0, layers=(1, 2), *, out_dir): ...

@function_job(version=2, rqmt={"mem": 2})
def revised(model, batch_size=1): ...

@function_job
def gather(first, /, second=2, *rest, **options): ...

@function_job
def names(self, cls, version, hash, tasks, out, function, run=1): ...

@function_job
def odd(x, mark=MISSING, weights=WEIGHTS, key=lambda x: -x, limit=float("nan")):
    return mark is MISSING, weights is WEIGHTS, key(x)
"""

# Recorded from the original: the hashes of classes that take just the arguments in the comments.
IDS = {
    "lab/evaluate.dCK2HLZl40ZX": [  # model="m"
        "evaluate('m')",
        "evaluate(model='m')",
        "evaluate('m', 1, 0.0, (1, 2))",
        "evaluate(layers=tuple([1, 2]), batch_size=1, model='m')",
    ],
    "lab/evaluate.QabXmwK4uDXD": ["evaluate('m', True)"],  # model="m", batch_size=True
    "lab/evaluate.w4Nuv1FgKVY0": ["evaluate('m', 1.0)", "evaluate('m', batch_size=1.0)"],  # model="m", batch_size=1.0
    "lab/evaluate.aP8LQvGEbKwW": ["evaluate('m', scale=-0.0)"],  # model="m", scale=-0.0
    "lab/evaluate.bLDbhO49HMj9": ["evaluate('m', layers=[1, 2])"],  # model="m", layers=[1, 2]
    "lab/evaluate.eDpDLc08uNQL": ["evaluate('m', layers=(True, 2))"],  # model="m", layers=(True, 2)
    "lab/evaluate.fFRIrsJ4AsWA": ["evaluate(evaluate('m').out)"],  # model=output_var("result")
    "lab/evaluate.yt6wCI2VQmTv": ["evaluate(evaluate('m').out_dir)"],  # model=output_path("files")
    "lab/revised.UtPtguLiLvyl": ["revised('m')", "revised('m', 1)"],  # model="m", with __sis_version__ = 2
    "lab/gather.X8VHGU0AeM8D": ["gather(1)", "gather(1, 2)", "gather(1, *[], second=2, **{})"],  # first=1
    "lab/gather.Oali8F9Ggw3M": ["gather(1, 2, 3, 4)"],  # first=1, rest=(3, 4)
    "lab/gather.mV6qCY2RZlby": [  # first=1, options={"first": 2, "out_dir": 3}
        "gather(1, first=2, out_dir=3)",
        "gather(1, 2, out_dir=3, first=2)",
    ],
    "lab/names.6wTBZcaC2Wvy": [  # self=1, cls=2, version=3, hash=4, tasks=5, out=6, function=7
        "names(1, 2, 3, 4, 5, 6, 7)",
        "names(self=1, cls=2, version=3, hash=4, tasks=5, out=6, function=7, run=1)",
    ],
    "lab/odd.cj1KkGDK8UIu": [
        "odd(1)",
        "odd(1, MISSING, WEIGHTS)",
        "odd(1, weights=WEIGHTS, limit=float('nan'))",
    ],  # x=1
}


@pytest.fixture
def define(monkeypatch):
    def define(source, name="recipe.lab"):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, "recipe", types.ModuleType("recipe"))
        monkeypatch.setitem(sys.modules, name, module)
        exec(f"from sisyphus.jobs import function_job\n{source}", vars(module))
        return module

    return define


def result_of(job):
    """Runs the saved job, as a worker would."""
    job._sis_setup_directory()
    saved = pickle.dumps(job)
    forget_jobs()
    pickle.loads(saved).run()
    return job.out.get()


@pytest.mark.parametrize("job_id", IDS)
def test_ids_never_change(define, job_id):
    lab = define(RECIPE)
    for call in IDS[job_id]:
        forget_jobs()
        assert eval(call, vars(lab)).job_id() == job_id, call


def test_a_new_parameter_another_order_and_other_options_keep_the_id(define):
    before = define("@function_job\ndef step(a, b): ...").step(1, 2).job_id()
    forget_jobs()
    lab = define("@function_job(rqmt={'gpu': 1}, resume=True)\ndef step(out_dir, b, a, c=3, *more, **options): ...")
    job = lab.step(2, 1)
    assert job.job_id() == before
    assert [(task.rqmt(), task.resumeable()) for task in job.tasks()] == [({"gpu": 1}, True)]


def test_a_default_that_cannot_be_saved_reaches_the_function_itself(define):
    lab = define(RECIPE)
    assert result_of(lab.odd(1)) == result_of(lab.odd(1, lab.MISSING, weights=lab.WEIGHTS)) == (True, True, -1)
    with pytest.raises(UserError, match=r"argument weights cannot be hashed.*tolist"):
        lab.odd(1, weights=np.zeros(3))


def test_a_value_that_differs_from_the_default_only_in_what_a_hash_misses_is_no_default(define):
    lab = define("from collections import OrderedDict\n@function_job\ndef step(x=OrderedDict(a=1, b=2)): ...")
    assert lab.step(collections.OrderedDict(a=1, b=2)) is lab.step() is not lab.step(collections.OrderedDict(b=2, a=1))


Pair = collections.namedtuple("Pair", "left right")
received = []


@dataclasses.dataclass(frozen=True, slots=True)
class Corpus:
    text: object
    size: object


class Holder:
    def __init__(self, path):
        self.path = path


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return ["wrapped", function(*args, **kwargs)]

    return wrapper


@function_job
def receive(first, /, out_dir, second=tk.Path("default.txt"), *rest, **options):  # noqa: B008
    """Notes its arguments."""
    received[:] = first, out_dir, second, rest, options


@function_job
@logged
@logged
def double(x, factor=2):
    return x * factor


def test_paths_and_values_arrive_plain_at_any_depth(tmp_path):
    step = Step()
    step._sis_setup_directory()
    step.var.set(3)

    def nested(path, value):
        return [{"a": (path, {path}, frozenset([path]))}, Pair(path, value + 1), Corpus([path], value)]

    job = receive(nested(step.out, step.var), tk.Path("b"), step.var, held=Holder(step.out), name=step.out + ".gz")
    assert result_of(job) is None
    first, out_dir, second, rest, options = received
    assert first == nested(pathlib.Path(step.out), 3) and type(first[1]) is Pair
    assert (second, rest, options["name"]) == (tmp_path / "b", (3,), f"{step.out}.gz")
    assert out_dir == pathlib.Path(job.out_dir) and out_dir.is_dir()
    assert options["held"].path.get_path() == step.out.get_path()


def test_a_path_that_is_a_default_is_an_input(tmp_path):
    job = receive(1)
    assert job._sis_inputs == {tk.Path("default.txt")} and job is receive(1, tk.Path("default.txt"))
    result_of(job)
    assert received[2] == tmp_path / "default.txt"


def test_parameters_may_be_named_like_the_members_of_a_job(define):
    gs.AUTO_SET_JOB_INIT_ATTRIBUTES = True
    lab = define("@function_job\ndef names(self, cls, hash, out, function, run=6): return list(locals().values())")
    assert result_of(lab.names(self=1, cls=2, hash=3, out=4, function=5)) == [1, 2, 3, 4, 5, 6]


def test_the_plain_function_stays_with_its_decorators():
    assert double.function(4) == result_of(double(4)) == ["wrapped", ["wrapped", 8]]
    assert pickle.loads(pickle.dumps(double.function)) is double.function
    assert str(inspect.signature(double)) == "(x, factor=2)"
    assert "out_dir" not in inspect.signature(receive).parameters and receive.__doc__ == "Notes its arguments."


def test_a_result_that_no_variable_holds_is_an_error_and_is_kept(define):
    job = define("import numpy\n@function_job\ndef step(): return {'a': numpy.ones(2)}").step()
    with pytest.raises(UserError, match=r"step\(\) cannot be stored: .*ndarray.*out_dir\. The value is kept") as caught:
        result_of(job)
    kept = pathlib.Path(str(caught.value).rpartition(" ")[2].removesuffix("."))
    assert pickle.loads(kept.read_bytes())["a"].tolist() == [1, 1] and not job.out.is_set()


def test_a_kind_of_dict_or_tuple_is_stored_plain_and_a_path_or_a_job_has_its_own_remedy(define):
    lab = define("""
import collections
@function_job
def count(): return [collections.Counter("aab"), collections.namedtuple("Pair", "a b")(1, collections.defaultdict(int))]
@function_job
def file(out_dir): return out_dir / "model"
@function_job
def outer(): return count()
""")
    assert repr(result_of(lab.count())) == "[{'a': 2, 'b': 1}, (1, {})]"
    for job, remedy in ((lab.file(), "out_dir.join_right"), (lab.outer(), r"call its \.function")):
        with pytest.raises(UserError, match=remedy):
            result_of(job)


def test_a_waiting_job_keeps_its_default_and_drops_no_argument(define):
    saved = pickle.dumps(job := define("@function_job\ndef step(a=1): return a").step())
    job._sis_setup_directory()
    forget_jobs()
    define("@function_job\ndef step(a=2, b=3): return a, b")
    pickle.loads(saved).run()
    assert job.out.get() == (1, 3)
    forget_jobs()
    define("@function_job\ndef step(b=3): return b")
    with pytest.raises(UserError, match="has lost its parameter a"):
        pickle.loads(saved).run()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("step = function_job(lambda: 1)", "a lambda has no name.*top level"),
        ("def make(n):\n @function_job\n def step(): return n\nmake(1)", "nested function.*as arguments"),
        ("def make(n):\n global step\n @function_job\n def step(): return n\nmake(1)", "nested function"),
        ("def bare(f):\n def call(): f()\n return call\n@function_job\n@bare\ndef step(): ...", "functools.wraps"),
        ("class Model:\n @function_job\n def step(self): ...", "Model.step cannot be a job: it is a method"),
        ("@function_job\nasync def step(): ...", "asyncio.run"),
        ("@function_job\nasync def step(): yield", "it is async"),
        ("@function_job\ndef step(): yield", "it is a generator"),
        ("@function_job\nclass Step: ...", "takes a function"),
        ("import functools\nfunction_job(functools.partial(print))", "takes a function"),
        ("function_job({'mem': 2})", "options by name"),
        ("def step(): ...\njob = function_job(step)", "above its def"),
        ("import functools\n@functools.cache\n@function_job\ndef step(): ...\nstep()", "topmost decorator"),
        ("A = {}\n@function_job\ndef step(a=A): ...\nstep(A)\nA['lr'] = 1\nstep(A)", "a in step.* Modify a copy"),
        ("class A: ...\nA = A()\n@function_job\ndef step(a=A): ...\nA.lr = 1\nstep()", "Modify a copy"),
        ("@function_job\ndef step(sis_tags): ...", "sis_tags is reserved"),
        ("@function_job\ndef step(out_dir, **options): ...\nstep(out_dir='.')", "gets out_dir from its job"),
        ("@function_job\ndef step(): ...\nstep().out_dir", "Give it a parameter out_dir"),
        ("@function_job\ndef step(a): ...\nstep()", r"step\(\) missing 1 required positional argument: 'a'"),
        ("@function_job\ndef step(a): ...\nstep(1, b=2)", r"step\(\) got an unexpected keyword argument 'b'"),
    ],
)
def test_a_mistake_is_refused_with_the_remedy(define, source, message):
    with pytest.raises(UserError, match=message):
        define(source)


def test_in_a_script_only_the_plain_function_can_be_called(define):
    script = define("@function_job\ndef step(): return 1", "__main__")
    assert script.step.function() == 1
    with pytest.raises(UserError, match=r"defined in __main__.*recipe module"):
        script.step()
