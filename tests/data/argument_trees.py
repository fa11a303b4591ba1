"""Seeded random job arguments. As a script, it prints the id and the inputs of a job for each of COUNT trees.

usage: argument_trees.py COUNT [ORDER]     (ORDER seeds the order in which dicts, sets and attributes are filled)
"""

import collections
import dataclasses
import enum
import functools
import pathlib
import random
import sys

from sisyphus import Job, Path, tk
from sisyphus.delayed_ops import Delayed, DelayedFormat, DelayedJoin

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class Options:
    value: object
    size: int = 3


class Slots:
    __slots__ = ("value", "unset")

    def __init__(self, value):
        self.value = value

    def method(self):
        pass


class OwnState:
    def __init__(self, value, noise):
        self.value, self.noise = value, noise

    def __sis_state__(self):
        return [self.value]


class Source(Job):
    def __init__(self, number):
        self.out = self.output_path("out")
        self.var = self.output_var("var")


class Holder(Job):
    def __init__(self, tree):
        self.tree = tree


class Trees:
    """`seed` decides the values, and `order` only how they are filled in. `loose` paths survive pickling."""

    def __init__(self, seed, order=0, loose=False):
        self.random = random.Random(seed)
        self.order = random.Random(order)
        self.loose = loose

    def text(self):
        length = self.random.choice([0, 1, 3, 8, 8, 8, 1400, 4080, 4090])  # records fold beyond 4096 bytes
        letters = self.random.choice(["ab", "a'\"\\\n, ()", "äß€𝄞"])
        return "".join(self.random.choices(letters, k=length))

    def key(self):
        r = self.random
        return r.choice([self.text, lambda: r.randrange(2, 99), lambda: (r.randrange(9), "k"), lambda: Colour.RED])()

    def path(self):
        r = self.random
        source = Source(r.randrange(5))
        overwritten = [Path("a", hash_overwrite=self.text()), Path("b", hash_overwrite=(source, "c")), Path("/abs")]
        bound = [source.out, source.var, source.out.join_right("part"), Path("relative")]
        return r.choice(overwritten if self.loose else overwritten + bound)

    def leaf(self):
        r = self.random
        constants = [None, True, False, -0.0, float("inf"), 2j, Colour.GREEN, Level.LOW, Options, max, range(3)]
        makers = [
            self.text,
            self.path,
            lambda: r.choice(constants),
            lambda: r.randint(-(10**30), 10**30),
            lambda: r.gauss(0, 1) * 10 ** r.randint(-20, 20),
            lambda: r.randbytes(r.randrange(6)),
            lambda: pathlib.PurePosixPath("dir", str(r.randrange(9))),
            lambda: r.choice([set, frozenset])(self.shuffled([self.key() for _ in range(r.randrange(5))])),
        ]
        return r.choice(makers)()

    def shuffled(self, items):
        return self.order.sample(items, len(items))

    def tree(self, depth=4):
        r = self.random
        if depth == 0 or r.random() < 0.15:
            return self.leaf()
        parts = [self.tree(depth - 1) for _ in range(r.randint(1, 4))]
        named = self.shuffled([(f"name{n}", part) for n, part in enumerate(parts)])
        makers = [
            lambda: parts,
            lambda: tuple(parts[1:]),
            lambda: [parts, parts],
            lambda: dict(self.shuffled(list({self.key(): part for part in parts}.items()))),
            lambda: collections.OrderedDict(named),
            lambda: with_attributes(named),
            lambda: Pair(parts[0], parts[-1]),
            lambda: Options(parts),
            lambda: Slots(parts),
            lambda: Slots(parts[0]).method,
            lambda: OwnState(parts, self.order.random()),
            lambda: functools.partial(with_attributes, parts[0], **dict(named)),
            lambda: DelayedFormat("{}", parts[0], **dict(named)),
            lambda: DelayedJoin(parts, ","),
            lambda: r.randrange(9) * Delayed(parts[0])[parts[-1]] + self.path(),
        ]
        return r.choice(makers)()


def with_attributes(named):
    holder = tk.Object()
    vars(holder).update(named)
    return holder


def main(count, order=0):
    for seed in range(count):
        job = Holder(Trees(seed, order).tree())
        print(job.job_id(), *sorted({path.rel_path() for path in job._sis_inputs}))


if __name__ == "__main__":
    import argument_trees  # what is defined in __main__ cannot be hashed

    argument_trees.main(*map(int, sys.argv[1:]))
