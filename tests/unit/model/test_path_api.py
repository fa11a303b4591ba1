"""Paths, variables and delayed operations, as recipes written for the original use them."""

import copy
import gzip
import math
import os
import pathlib
import pickle
from collections.abc import Iterable

import pytest
from support.in_process import Step, echo, empty_model, finish  # noqa: F401

from sisyphus import Path, gs, tk
from sisyphus.delayed_ops import Delayed, DelayedFormat, DelayedJoin, DelayedSlice
from sisyphus.hash import get_object_state, short_hash
from sisyphus.job_path import Variable, VariableNotSet


def test_locations_are_neither_normalised_nor_resolved():
    out = Step().out
    assert out.rel_path() == f"work/{Step().job_id()}/output/out"
    assert out.get() == str(out) == f"{out}" == os.fspath(out) == f"{gs.BASE_DIR}/{out.rel_path()}"
    assert Path("./a/../b/").get_path() == f"{gs.BASE_DIR}/./a/../b/"
    assert repr(Path("/a")) == "<Path /a>"


def test_only_a_cached_path_in_a_worker_goes_through_file_caching(monkeypatch):
    gs.file_caching = lambda path: f"`cf {path}`"
    cached = Path("/a", cached=True)
    assert str(cached) == "/a"
    monkeypatch.setattr(Path, "cacheing_enabled", True)
    assert (str(cached), str(Path("/a")), cached.get(), tk.uncached_path(cached)) == ("`cf /a`", "/a", "/a", "/a")
    assert DelayedFormat("{} {named}", cached, named=cached).get() == "/a `cf /a`"


def test_availability_asks_the_callable_then_the_creator_then_the_disk():
    class Early(Step):
        def path_available(self, path):
            return path == self.out

    pathlib.Path("file").touch()
    finish(Step(1))
    assert [Path("file").available(), Path("none").is_set()] == [True, False]
    assert [Step(1).out.available(), Step(2).out.available()] == [True, False]
    assert [Early().out.available(), Early().var.available()] == [True, False]
    assert not Path("out", Step(1), available=lambda path: False).available()


def test_joining_extends_the_overwrite_and_keeps_the_flags():
    joined = Path("a", Step(), cached=True, hash_overwrite="h", available=echo).join_right("b").copy_append(".gz")
    assert (joined.path, joined.hash_overwrite) == ("a/b.gz", (None, "h/b.gz"))
    assert (joined.creator, joined.cached, joined._available) == (Step(), True, echo)


def test_attributes_can_be_assigned_later():
    path = Path("a")
    path.hash_overwrite, path.tags, path.users = "b", {"tag"}, set()
    assert short_hash(path) == short_hash(Path("b"))
    assert Step(path).tags == {"tag"}


def test_equality_and_order_ignore_the_overwrite():
    assert Path("a", hash_overwrite="x") == Path("a")
    assert len({Path("a"), Path("a"), Variable("a"), Path("a", Step()), "a"}) == 4
    assert sorted([Step().out, Path("b"), Variable("a")]) == [Variable("a"), Path("b"), Step().out]
    with pytest.raises(AssertionError):
        sorted([Path("a"), "b"])


def test_pickling_cuts_a_path_loose_and_a_deep_copy_does_not():
    out = Step().out
    assert pickle.loads(pickle.dumps(out)) == copy.copy(out) == Path(out.get_path())
    assert copy.deepcopy(out) == out.copy() == out
    assert get_object_state(out)["creator"] is Step()
    gs.INCLUDE_CREATOR_STATE = True
    assert pickle.loads(pickle.dumps(out)) == out


def test_sizes_and_lines_of_plain_and_zipped_files():
    pathlib.Path("plain").write_text("a\nb")
    pathlib.Path("zipped").write_bytes(gzip.compress(b"a\nb\nc\n"))
    plain, zipped = Path("plain"), Path("zipped")
    assert (plain.size(), plain.lines(), plain.is_zipped(), plain.estimate_text_size()) == (3, 2, False, 3)
    assert (zipped.lines(), zipped.is_zipped(), zipped.estimate_text_size()) == (3, True, int(3.5 * zipped.size()))
    assert Path("none").is_zipped() is None


def test_a_variable_is_stored_as_text_or_pickle_and_read_anew():
    text, pickled = Variable("text"), Variable("pickled", pickle=True)
    text.set({"a": [math.inf]})
    pickled.set(pathlib.PurePath("a"))
    assert pathlib.Path("text").read_text() == "{'a': [inf]}\n"
    assert (text.get(), pickled.get()) == ({"a": [math.inf]}, pathlib.PurePath("a"))
    text.set("b")
    assert (str(text), repr(text), text.is_set()) == ("b", "<Variable text b>", True)
    assert not isinstance(text, os.PathLike)


def test_an_unset_variable():
    assert (Step().var.get(), Variable("v", backup=1).get(), repr(Variable("v"))) == (None, 1, "<Variable v>")
    with pytest.raises(VariableNotSet):
        Variable("v").get()
    gs.RAISE_VARIABLE_NOT_SET_EXCEPTION = False
    assert Variable("v").get() == f"<UNFINISHED VARIABLE: {gs.BASE_DIR}/v>"


def test_reading_outside_a_worker_can_be_forbidden(monkeypatch):
    gs.DELAYED_CHECK_FOR_WORKER = True
    with pytest.raises(AssertionError):
        Path("/a").get()
    monkeypatch.setattr(tk, "_sis_running_in_worker", True)
    assert Path("/a").get() == "/a"


@pytest.mark.parametrize(
    "expression",
    [
        "x + 2, 2 + x, x - 2, 2 - x, x * 2, 2 * x, x * x",
        "x / 2, 2 / x, x // 2, 20 // x, x % 4, x ** 2, 2 ** x, pow(x, 2, 5)",
        "round(x / 3), round(x / 3, 2)",
    ],
)
def test_arithmetic_is_evaluated_when_it_is_read(expression):
    variable = Variable("x")
    delayed = eval(expression, {"x": variable})
    assert not any(value.is_set() for value in delayed)
    variable.set(7)
    assert tuple(value.get() for value in delayed) == eval(expression, {"x": 7})


def test_text_and_function_operations():
    word = Delayed("abc")
    assert word[1:].replace("b", "B").rformat("{}-{}", word[0]).get() == "Bc-a"
    assert Delayed("{0:.1f} {k[0]} {k!r}").format(Delayed(1), k=word).get() == "1.0 a abc"
    assert word.function(echo, word, k=1).get() == (("abc", word), {"k": 1})
    assert Delayed(echo)(word, [word], k=word).get() == (("abc", [word]), {"k": "abc"})
    assert (DelayedSlice(word).get(), DelayedJoin([Path("/a"), word], ",").get()) == ("ab", "/a,abc")
    with pytest.raises(AssertionError):
        word.function(lambda text: text)


def test_a_fallback_applies_while_a_direct_operand_is_unset():
    unset = Variable("x")
    assert [value.fallback(0).get() for value in (unset, unset + 1, DelayedFormat("{k}", k=unset))] == [0, 0, 0]
    assert Delayed([unset]).fallback(0).get() == [unset]


def test_every_operation_can_tell_whether_it_is_set():
    x = Variable("x")
    operations = [DelayedJoin([x], ","), DelayedSlice(x), Delayed(echo)(k=x)]
    assert not any(operation.is_set() for operation in operations)
    x.set("ab")
    assert all(operation.is_set() for operation in operations)


def test_a_delayed_keyword_takes_a_format_spec():
    assert DelayedFormat("{rate:.2f}", rate=Delayed(1) / 3).get() == "0.33"


def test_a_delayed_value_can_be_zipped_but_is_no_iterable():
    assert {name: value.get() for name, value in zip("ab", Delayed([1, 2]), strict=False)} == {"a": 1, "b": 2}
    assert not isinstance(Path("a"), Iterable)


def test_iterating_over_a_path_ends_with_an_error():
    with pytest.raises(TypeError, match="Put it in a list"):
        list(Path("a"))
    assert Delayed(range(200_000))[100_000].get() == 100_000


def test_a_hashed_file_follows_its_content_and_not_its_name():
    for name, text in (("a", "same"), ("b", "same"), ("c", "other")):
        pathlib.Path(name).write_text(text)
    assert Step(tk.hashed_file("a")) is Step(tk.hashed_file("b")) is not Step(tk.hashed_file("c"))
