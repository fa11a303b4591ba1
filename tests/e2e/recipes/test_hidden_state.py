"""Arguments that differ in what an id does not cover: with torch, and from one run to the next."""

import collections
import dataclasses
import datetime
import decimal
import functools
import re

import numpy as np
import pytest
import torch
from support.in_process import Step, echo, empty_model  # noqa: F401

from sisyphus import tk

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
