"""What a variable stores can be read, and NumPy's numbers serve wherever Python's do."""

import datetime
import json
import pathlib
from math import inf, nan

import numpy as np
import pytest
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus import Task, gs
from sisyphus.delayed_ops import Delayed, DelayedSlice
from sisyphus.hash import short_hash
from sisyphus.job_path import Variable
from sisyphus.jobs import Parallel
from sisyphus.task import bind, policy_of

SCALARS = [
    *(np.dtype(code).type(3) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]),
    *(kind(number) for kind in (np.float16, np.float32, np.float64) for number in (0.1, -0.0, nan, -inf)),
    np.uint64(2**64 - 1),
    np.complex64(0.1 - 0.2j),
    np.complex128(complex(nan, inf)),
    np.True_,
    np.False_,
    np.str_("it's np.float64(1)"),
    np.bytes_(b"a"),
    np.void(b"ab"),
    np.array([(1, 0.1)], "i4,f4")[0],
    np.datetime64("2020-02"),
    np.datetime64("2020-02-03T04"),
    np.datetime64("2020-02-03T04:05:06.007"),
    np.datetime64("NaT", "s"),
    np.timedelta64(5, "10ms"),
    np.timedelta64(-2, "D"),
]


def stored(text):
    pathlib.Path("v").write_text(text + "\n")
    return Variable("v")


def python_value(scalar):
    return {np.longdouble: float, np.clongdouble: complex}.get(type(scalar), type(scalar).item)(scalar)


@pytest.mark.parametrize("scalar", SCALARS, ids=repr)
def test_a_numpy_scalar_reads_back_as_pythons_whoever_stored_it(scalar):
    def nested(value):
        return {"a": [value, (value,)], "b": {value: {value}} if not isinstance(scalar, np.void) else None}

    variable = Variable("v")
    variable.set(nested(scalar))
    expected = repr(nested(python_value(scalar)))
    assert pathlib.Path("v").read_text() == expected + "\n"
    assert repr(variable.get()) == repr(stored(repr(nested(scalar))).get()) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("numpy.datetime64('2020-01-01T03','h')", datetime.datetime(2020, 1, 1, 3)),
        ("numpy.timedelta64(5000,'ns')", datetime.timedelta(microseconds=5)),
        ("void(b'\\x61')", b"a"),
        ("(1, 2.)", (1, 2.0)),
        ("  3/4 \n", 0.75),
        ("dict(a=float('inf'))", {"a": inf}),
    ],
)
def test_what_numpy_1_or_a_shell_command_wrote_is_read(text, value):
    assert stored(text).get() == value


class Scores(dict):
    pass


def nested_deeply(levels):
    value = 1
    for _ in range(levels):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    "value",
    [set(), frozenset({1}), range(1, 9, 2), bytearray(b"a"), -1j, 10**30, Scores(a=np.int8(1)), nested_deeply(150)],
    ids=lambda value: type(value).__name__,
)
def test_other_values_read_back_equal(value):
    Variable("v").set(value)
    assert Variable("v").get() == value


def test_a_delayed_expression_is_stored_as_its_value():
    Variable("v").set([Delayed(np.float32(1.5)) * 2])
    assert Variable("v").get() == [3.0]


@pytest.mark.skipif(np.finfo(np.longdouble).eps == np.finfo(float).eps, reason="longdouble is a double here")
def test_a_long_double_is_not_rounded_in_silence():
    with pytest.raises(TypeError, match="would round its longdouble"):
        Variable("v").set(np.longdouble(1) / 3)


@pytest.mark.parametrize("text", ["open('ran', 'w')", "np.float64(open('ran', 'w'))", "array([1, 2])", "[1, ", ""])
def test_a_file_that_is_not_plain_data_is_reported_and_not_run(text):
    with pytest.raises(EOFError, match="holds no value that can be read"):
        stored(text).get()
    assert not pathlib.Path("ran").exists()


def test_delayed_operations_take_numpys_numbers():
    def expressions(two, half):
        x = Delayed([1, 2, 3])
        return [x[two] * half, half * x[0], x[:two], round(x[0], two), DelayedSlice(x, two), Delayed("{}").format(two)]

    assert Step(expressions(np.int64(2), np.float32(0.5))) is Step(expressions(2, 0.5))
    assert Step(Delayed(1) * np.float64(2)) is not Step(Delayed(1) * 2.0)  # it has always had an id of its own


def test_tasks_and_keep_values_take_numpys_numbers():
    job = Step().set_keep_value(np.int64(7))
    gs.MAX_SUBMIT_RETRIES = np.int64(2)
    task = Task("run", args=np.arange(4), parallel=np.int64(2), tries=np.int8(3), continuable=np.False_)
    bind(task, job)
    assert json.dumps([job.keep_value(), task.task_ids(), policy_of(task)[:4]]) == "[7, [1, 2], [false, 3, 2, false]]"
    assert not task.finished(np.int64(1))
    with pytest.raises(ValueError, match="parallel=-1"):
        Task("run", parallel=np.int64(-1))


def test_parallel_takes_numpys_numbers_and_hashes_as_with_pythons():
    assert short_hash(Parallel(model=np.int64(2))) == short_hash(Parallel(model=2))
