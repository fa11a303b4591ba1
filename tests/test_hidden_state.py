"""Arguments that differ in what an id does not cover."""

import collections
import copy
import dataclasses
import datetime
import decimal
import fractions
import functools
import random
import re

import numpy as np
import pytest
import torch
from in_process import Step, echo, empty_model  # noqa: F401
from omegaconf import OmegaConf

from sisyphus import Job, hash, tk

rng = np.random.default_rng
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Holder:
    value: object


class Labelled(dict):
    def __init__(self, label=None):
        self.label = label


class Dotted(dict):
    __getattr__ = dict.get


class Queue(collections.deque):
    pass


class Price(decimal.Decimal):
    pass


class Day(datetime.date):
    pass


class Chosen:
    def __init__(self, noise):
        self.noise = noise

    def __sis_state__(self):
        return "always the same"


class Choosy(Job):
    """Hashes a copy of its first argument, and nothing else."""

    def __init__(self, x, y=None):
        pass

    @classmethod
    def hash(cls, parsed_args):
        return super().hash(copy.deepcopy({"x": parsed_args["x"]}))


class Drawing(Job):
    def __init__(self, rng):
        self.drawn = rng.random()


def closure(value):
    def inner():
        return value

    return inner


def wrapped(value):
    @functools.wraps(echo)
    def wrapper():
        return value

    return wrapper


def inner_class(value):
    class Inner:
        size = value

    return Inner


def layer(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2, 2))


def alarms(caplog):
    return [message for message in caplog.messages if "different arguments" in message]


HIDDEN = {
    "generator": (rng, "x"),
    "spawned generator": (lambda n: Holder(rng(n).spawn(1)), "x.value[0]"),
    "matrix": (lambda n: np.array([[n]]).view(np.matrix), "x"),
    "tensor": (lambda n: torch.tensor([n]), "x"),
    "middle of a long tensor": (lambda n: (torch.arange(10_000) == 5000 + n).bfloat16(), "x"),
    "dtype of a tensor": (lambda n: torch.zeros(2, dtype=(torch.int32, torch.float32)[n - 1]), "x"),
    "shape of a tensor": (lambda n: torch.zeros(n, 2 // n), "x"),
    "sparse tensor": (lambda n: torch.tensor([0, n]).to_sparse(), "x"),
    "module": (layer, "x._modules['0']._parameters['weight']"),
    "order": (lambda n: collections.OrderedDict.fromkeys(("ab", "ba")[n - 1]), "x"),
    "factory": (lambda n: collections.defaultdict((list, set)[n - 1]), "x"),
    "attribute of a dict": (Labelled, "x"),
    "deque": (lambda n: Queue([n]), "x"),
    "decimal": (Price, "x"),
    "date": (lambda n: Day(2020, 1, n), "x"),
    "exception": (ValueError, "x"),
    "closure": (lambda n: closure(np.array([n])), "x"),
    "wrapper": (wrapped, "x"),
    "inner class": (inner_class, "x"),
    "inner object": (lambda n: inner_class(n)(), "x"),
    "nested": (lambda n: {"a": [0, Holder(Pair(1, rng(n)))]}, "x['a'][1].value[1]"),
    "in a dict's subclass": (lambda n: Dotted(a=rng(n)), "x['a']"),
    "in a set": (lambda n: {rng(0), rng(n)}, "x{...}"),
    "as a key": (lambda n: {rng(n): 1}, "x{...}"),
    "in a partial": (lambda n: functools.partial(echo, noise=rng(n)), "x.keywords['noise']"),
    "delayed": (lambda n: tk.Delayed(rng(n)), "x.a"),
    "swapped": (lambda n: [rng(n), rng(3 - n)], "x[0]"),
}


@pytest.mark.parametrize(("make", "route"), HIDDEN.values(), ids=HIDDEN)
def test_only_a_different_value_behind_one_id_is_reported_with_its_route_and_both_lines(caplog, make, route):
    first = Step(make(1))
    assert Step(make(1)) is first and not alarms(caplog)
    assert Step(make(2)) is first
    (alarm,) = alarms(caplog)
    file, _, line = first._sis_origin.rpartition(":")
    assert alarm.startswith(f"{file}:{int(line) + 2}: ")
    assert f"argument {route} differs from that at {first._sis_origin}," in alarm


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        range,
        lambda n: re.compile("a" * n),
        lambda n: fractions.Fraction(1, n),
        lambda n: np.dtype(f"i{n}"),
        datetime.timedelta,
    ],
)
def test_values_that_the_id_covers_make_jobs_of_their_own_with_no_warning(caplog, make):
    assert Step(make(1)) is Step(make(1)) is not Step(make(2))
    assert not caplog.messages


def test_a_cached_block_tells_apart_what_the_hash_cannot():
    @tk.block(cache=True)
    def draw(generator):
        return [generator.random()]

    assert draw(rng(1)) is draw(rng(1)) and draw(rng(1)) != draw(rng(2))


def test_equal_values_that_were_built_differently_raise_no_alarm(caplog):
    shared = torch.arange(6).reshape(2, 3)
    first = Step({"a": shared.T, "b": shared.T, "c": collections.defaultdict(list, a=1, b=2)})
    again = {"c": collections.defaultdict(list, b=2, a=1), "b": shared.T.contiguous(), "a": shared.clone().T}
    assert Step(again) is first and not alarms(caplog)


def test_a_torch_generator_that_was_seeded_again_is_reported(caplog):
    generator = torch.Generator()
    assert Step(generator.manual_seed(1)) is Step(generator.manual_seed(1)) and not alarms(caplog)
    Step(generator.manual_seed(2))
    assert "Pass the seed" in alarms(caplog)[0]


@pytest.mark.parametrize("make", [collections.OrderedDict, functools.partial(collections.defaultdict, list)])
def test_a_job_gets_a_true_copy_of_an_ordered_or_default_dict(make):
    given = make({"b": [1], "a": Step().out})
    job = Step(given)
    assert repr(job.x) == repr(given) and job.x["b"] is not given["b"] and job._sis_inputs == {Step().out}


def test_a_constructor_may_draw_from_its_generator(caplog):
    assert Drawing(rng(1)) is Drawing(rng(1)) and not alarms(caplog)


def test_what_is_left_out_on_purpose_raises_no_alarm(caplog):
    assert Step(Chosen(rng(1))) is Step(Chosen(rng(2)))
    assert Choosy(rng(1), rng(2)) is Choosy(rng(1), rng(1)) is Choosy(rng(1), rng(3))
    assert not alarms(caplog)
    Choosy(rng(2))
    assert "argument x differs" in alarms(caplog)[0]


def test_a_wrapper_is_told_from_the_function_whose_name_it_took(caplog):
    assert Step(echo) is Step(wrapped(1))
    assert "argument x differs" in alarms(caplog)[0]


def test_objects_of_two_classes_with_one_name_are_told_apart(caplog, monkeypatch):
    monkeypatch.setattr(hash, "_module_by_tag", {})
    monkeypatch.setattr(hash, "_ambiguous_tags", set())
    old, new = (type("Model", (), {"__module__": module}) for module in ("old", "new"))
    first = Step([old()])
    assert Step([new()], 1) is Step([new()], 1) and Step([old()]) is first and not alarms(caplog)
    assert Step([new()]) is first
    assert "argument x[0] differs" in alarms(caplog)[0] and "of old or of new" in alarms(caplog)[0]


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (OmegaConf.create({"a": {"b": 1}}), "OmegaConf.to_container"),
        (OmegaConf.create({"a": [1]}).a, "OmegaConf.to_container"),
        (np.random.RandomState(1), "Pass the seed"),
        (np.arange(3), ".tolist()"),
        (np.int64(3), ".item()"),
    ],
)
def test_a_refused_value_of_a_known_library_gets_its_remedy(value, remedy):
    with pytest.raises(TypeError, match=rf"argument x\['a'\] cannot be hashed: .*{re.escape(remedy)}"):
        Step({"a": value})


def test_a_finished_job_is_stale_when_another_run_gives_it_another_seed(setup):
    setup.settings("JOB_AUTO_CLEANUP = True\nWAIT_PERIOD_JOB_CLEANUP = 0\nJOB_CLEANER_INTERVAL = 0")
    setup.recipe("""
        from numpy.random import default_rng

        class Draw(Job):
            def __init__(self, rng):
                self.rng = rng
                self.out = self.output_var("out")

            def run(self):
                self.out.set(self.rng.random(3).mean())
    """)
    setup.config('tk.register_output("a", Draw(default_rng(1)).out)')
    assert "stale:" not in setup.manager()
    assert float((setup / "output/a").read_text()) == rng(1).random(3).mean()
    setup.config('\n\ntk.register_output("a", Draw(default_rng(1)).out)')
    assert "stale:" not in setup.manager()
    setup.config('\ntk.register_output("a", Draw(default_rng(2)).out)')
    expected = "argument rng at config.py:5 differs from the one that it ran with, from config.py:4: .* Pass the seed"
    assert re.search(expected, setup.manager())
