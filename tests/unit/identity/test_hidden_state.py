"""Arguments that differ in what an id does not cover."""

import collections
import copy
import datetime
import fractions
import functools
import random
import re

import numpy as np
import pytest
from omegaconf import OmegaConf
from support.in_process import Step, echo, empty_model  # noqa: F401

from sisyphus import Job, hash, tk

rng = np.random.default_rng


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


def wrapped(value):
    @functools.wraps(echo)
    def wrapper():
        return value

    return wrapper


def alarms(caplog):
    return [message for message in caplog.messages if "different arguments" in message]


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
    monkeypatch.setattr(hash, "ambiguous_tags", set())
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
