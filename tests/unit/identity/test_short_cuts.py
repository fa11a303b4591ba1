"""The short cuts of hashing, copying and the search for paths give what the plain rules give."""

import copy
import pickle

import numpy as np
import pytest
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus import Path, gs, hash
from sisyphus.identity.argument_copy import ArgumentCopy
from sisyphus.identity.object_state import Unhashable
from sisyphus.tools import extract_paths


def by_definition(value):
    return hash._by_definition(value, by_definition)


class Plain:
    def __init__(self, target=None):
        self.target = target


class Tree(Plain):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self.target[name]

    def __sis_state__(self):
        return {"tree": self.target}


class Forwarding(Plain):
    def __getattr__(self, name):
        if name == "target":
            raise AttributeError(name)
        return getattr(self.target, name)

    def __sis_state__(self):
        return None


class Pair(tuple):
    pass


def test_nested_dicts_that_are_equal_or_look_alike_keep_their_own_encodings():
    number = np.float64(0.5)
    alike = [1, 1.0, True, 0.0, -0.0, "1", [1], (1,), number.tobytes(), number, "é", Plain(1), Plain(1.0)]
    values = [[[{"x": one}, {1: one}, {True: one}]] for one in alike]
    assert [hash.sis_hash_helper(one) for one in 2 * values] == [by_definition(one) for one in 2 * values]
    with pytest.raises(Unhashable):
        hash.sis_hash_helper([[{"x": bytearray(number.tobytes())}]])


def test_a_pair_of_texts_is_folded_by_its_length_in_bytes():
    names = ["", "it's\n", "\udcff", *(letter * count for letter in "xé" for count in range(2030, 2040)), "x" * 5000]
    pairs = [(origin, name) for origin in ("", "x" * 2034) for name in names]
    assert list(map(hash.sis_hash_helper, pairs)) == list(map(by_definition, pairs))


def test_a_nested_dict_that_has_changed_gives_another_job():
    config = {"model": {"layers": [1, 2]}}
    first = Step(config)
    config["model"]["layers"].append(3)
    assert Step(config) is not first is Step({"model": {"layers": [1, 2]}})


def test_a_wrapper_is_asked_for_the_hooks_of_each_target():
    path = Path("corpus")
    values = [Forwarding(Plain()), Forwarding(path), Forwarding(Pair([path]))]
    Step(values[0])
    assert hash.sis_hash_helper(values[1]) == hash.sis_hash_helper(path)
    assert [extract_paths(value) for value in values] == [set(), set(), {path}]
    assert type(ArgumentCopy().of(values[1])) is Path


def test_hooks_count_although_the_getattr_refuses_them(monkeypatch):
    tree, path = Tree({"x": 1}), Path("corpus")
    Step(tree)
    assert hash.sis_hash_helper(tree) == b"(Tree, %b)" % by_definition({"tree": {"x": 1}})
    tree.__getnewargs__ = lambda: (path,)
    assert extract_paths(tree) == {path}
    tree._sis_hash = lambda: b"of the object"
    assert hash.sis_hash_helper(tree) == b"of the object"
    monkeypatch.setattr(Tree, "_sis_hash", lambda self: b"of the class", raising=False)
    assert hash.sis_hash_helper(Tree()) == b"of the class"


class Secretive(Plain):
    def __sis_state__(self):
        return None


class Borrowing:
    def __sis_state__(self):
        return Path("corpus", tags={"borrowed"})


def test_tags_come_from_the_state_of_an_object_and_not_from_what_it_hides():
    tagged = Path("corpus", tags={"de"})
    assert Step(Plain([Tree({"x": tagged})])).tags == Step(Plain(frozenset({tagged}))).tags == {"de"}
    assert not Step(Secretive([tagged, np.zeros(2)])).tags
    gs.JOB_USE_TAGS_IN_PATH = True
    assert Step(Borrowing())._sis_path().endswith(".borrowed")


def test_mistakes_are_found_in_the_state_of_an_object_and_not_in_what_it_hides(caplog):
    first = Step()
    Step(Secretive(str(first.out)), 1)
    Step(Secretive(first), 2)
    assert not caplog.text
    Step(Plain({"model": str(first.out)}))
    Step(Plain(first))
    assert f"an output of {first.job_id()} as a string" in caplog.text
    assert f"the job {first.job_id()} as an argument" in caplog.text


class Slotted(Plain):
    __slots__ = ("extra",)


class Restored(Plain):
    def __setstate__(self, state):
        self.target = "restored"


def test_a_copy_has_the_shape_that_deepcopy_gives():
    shared, slotted, cyclic = [1], Slotted(), Tree({})
    slotted.extra = shared
    cyclic.target["back"] = cyclic
    value = [shared, Plain(shared), Tree({"x": shared}), slotted, Restored(shared), cyclic, {cyclic}, (shared,)]
    twin = ArgumentCopy().of(value)
    assert pickle.dumps(twin) == pickle.dumps(copy.deepcopy(value))
    assert twin[0] is twin[1].target is twin[2].x is twin[3].extra is not shared
    assert twin[6] == {twin[5].back} != {cyclic}
