"""The registry's promises under seeded faults. REGISTRY_SEEDS=FIRST-LAST runs other seeds, or replays one."""

import itertools
import os
from collections import Counter

import pytest

from simulation import registry
from simulation.registry import Violation, World, cost_of_meeting
from sisyphus.rendezvous import master
from sisyphus.store.records import Cause

_FIRST, _, _LAST = os.environ.get("REGISTRY_SEEDS", "1-60").partition("-")
SEEDS = range(int(_FIRST), int(_LAST or _FIRST) + 1)


def run(seeds, is_elastic=False):
    for seed in seeds:
        try:
            yield World(seed, is_elastic=is_elastic).run()
        except Violation as violation:
            raise Violation(f"seed {seed}: {violation}") from violation


def test_one_master_and_one_roster_in_a_generation_and_never_ranks_of_two():
    seen = Counter()
    for world in run(SEEDS):
        seen["succeeded"] += world.verdict is not None and world.verdict.cause is Cause.SUCCEEDED
        seen["restarted"] += len(world.rosters) > 1
        seen["elected again"] += len(set().union(*world.masters.values())) > 1
    print(dict(seen))
    assert len(SEEDS) < 60 or min(seen.values()) > len(SEEDS) / 10, "the faults are too mild or too harsh to prove much"


def test_the_same_holds_while_nodes_join_and_the_roster_shrinks_and_it_ends_at_the_largest_size():
    seen = Counter()
    for world in run(SEEDS, is_elastic=True):
        changes = list(itertools.pairwise(world.sizes_used()))
        seen["settled"] += world.has_checked_size
        seen["shrank"] += any(after < before for before, after in changes)
        seen["grew"] += any(after > before for before, after in changes)
        seen["led by one that joined"] += any(
            world.nodes[int(one)].request for one in set().union(*world.masters.values())
        )
    print(dict(seen))
    assert len(SEEDS) < 60 or min(seen.values()) > len(SEEDS) / 20, "the faults are too mild or too harsh to prove much"


def test_it_catches_a_master_that_never_grows(monkeypatch):
    monkeypatch.setattr(
        master.Master, "can_grow", property(lambda self: False, lambda self, value: None), raising=False
    )
    with pytest.raises(Violation, match="it runs on"):
        list(run(range(60), is_elastic=True))


def test_it_catches_an_election_by_looking_and_then_renaming(monkeypatch):
    def look_then_rename(self, path, data):
        is_absent = os.path.basename(path) not in self.listing(os.path.dirname(path))
        if is_absent:
            self.write_atomically(path, data)
        return is_absent

    monkeypatch.setattr(registry.Filesystem, "publish", look_then_rename)
    with pytest.raises(Violation, match="two masters"):
        list(run(range(60)))


@pytest.mark.parametrize("is_elastic", [False, True])
def test_it_catches_a_master_that_does_not_wait_for_the_old_ranks(monkeypatch, is_elastic):
    monkeypatch.setattr(master, "_has_stopped", lambda entry, generation: True)
    with pytest.raises(Violation, match=r"alive at once|were alive"):
        list(run(range(60), is_elastic))


def test_file_operations_grow_linearly_with_the_nodes():
    (few_operations, few_names), (operations, names) = cost_of_meeting(64), cost_of_meeting(1024)
    assert operations <= 16 * few_operations * 1.05
    assert names <= 16 * few_names * 1.05
