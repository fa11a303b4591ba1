"""What a manager makes of a spool in which an allocation moves entries while it looks."""

import time
from collections import Counter

import pytest

from sisyphus.base import copies
from sisyphus.base.process import ProcessId
from sisyphus.engines.pool import allocator, packing
from sisyphus.engines.pool import spool as spools
from sisyphus.engines.pool.packing import START_UP_S, Rules, Size
from sisyphus.engines.pool.spool import AllocationRequest, Call, Entry, Gate, Spool

TASK = Size(1, 1, 0, 3600)
BUNDLE = Rules(TASK.lasting(2 * TASK.seconds + START_UP_S), max_allocations=9, idle_s=0, in_turn=True)


@pytest.mark.parametrize("has_ended", [False, True], ids=["running", "ended"])
def test_an_entry_that_is_taken_during_a_scan_is_no_backlog(tmp_path, monkeypatch, has_ended):
    monkeypatch.setattr(spools, "private_folder", lambda name: str(tmp_path / name))
    spool, own, now = Spool(), ProcessId.own(), time.time()
    first, second = entries = [Entry.new("ab", key, TASK) for key in "12"]
    for entry in entries:
        spool.add(entry, Call([], 1, "output", "log"))
    request = AllocationRequest(own, now, BUNDLE.size, 0, True, 1, "", None, copies.origin_of(str(tmp_path)))
    allocation = spool.create("ab", request)
    ran_s = TASK.seconds if has_ended else 0
    allocation.pass_gate(Gate(own, "node", now - ran_s, now - ran_s + BUNDLE.size.seconds))
    allocation.mark_started()

    def list_then_take(folder, list_entries=spools.entries_in):
        listed = list_entries(folder)
        if folder == allocation.waiting_folder:
            assert allocation.take(first)
            allocation.record(spools.STARTED, first)
            if has_ended:
                allocation.record(spools.ENDED, first, 0)
                allocation.drop(first)
        return listed

    monkeypatch.setattr(spools, "entries_in", list_then_take)
    spool.scan(fresh=False)

    backlog = Counter(entry.size for entry in spool.waiting.values())
    assert packing.decide(BUNDLE, backlog, [allocator._offer(allocation, now)]).requests == []
    assert list(spool.waiting.values()) == [second]
