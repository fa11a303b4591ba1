"""What a manager makes of a pool's files, which an allocation changes while it looks, and whose listings may be old."""

import time
from collections import Counter

import pytest

from sisyphus import global_settings as gs
from sisyphus.backend import Handle, Request, Resources, Submission
from sisyphus.backend.adapter import backend_of
from sisyphus.base import copies, filesystem
from sisyphus.base.process import ProcessId
from sisyphus.engines import SlurmEngine
from sisyphus.engines.pool import allocator, packing
from sisyphus.engines.pool import files as pool_files
from sisyphus.engines.pool.files import ENDED, STARTED, AllocationRequest, Call, Entry, Event, Gate, PoolFiles
from sisyphus.engines.pool.node import Run
from sisyphus.engines.pool.packing import START_UP_S, Rules, Size

TASK = Size(1, 1, 0, 3600)
BUNDLE = Rules(TASK.lasting(2 * TASK.seconds + START_UP_S), max_allocations=9, idle_s=0, in_turn=True)


@pytest.fixture(autouse=True)
def in_a_setup(tmp_path, monkeypatch):
    monkeypatch.setattr(gs, "BASE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def begin(allocation):
    now = time.time()
    allocation.pass_gate(Gate(ProcessId.own(), "node", now, now + BUNDLE.size.seconds))
    allocation.mark_started()


def steps_of(allocation, entry):
    """A dispatcher's, for one task."""
    return [
        lambda: allocation.take(entry),
        lambda: allocation.record(Event.now(STARTED, entry)),
        lambda: allocation.record(Event.now(ENDED, entry, 0)),
        lambda: allocation.drop(entry),
    ]


def bundle_of_two():
    files, entries = PoolFiles(), [Entry.new("ab", key, TASK) for key in "12"]
    for entry in entries:
        files.add(entry, Call([], 1, "output", "log"))
    origin = copies.origin_of(gs.BASE_DIR)
    request = AllocationRequest(ProcessId.own(), time.time(), BUNDLE.size, 0, True, 1, "", None, origin)
    allocation = files.create("ab", request)
    begin(allocation)
    return files, allocation, *entries


@pytest.mark.parametrize("folder", ["waiting", "running"])
@pytest.mark.parametrize(("before", "after"), [(n, m) for m in range(5) for n in range(m)])
def test_an_entry_that_moves_on_during_a_scan_counts_once_until_it_has_ended(monkeypatch, folder, before, after):
    files, allocation, first, second = bundle_of_two()
    steps = steps_of(allocation, first)
    for step in steps[:before]:
        step()

    def list_then_move(path, list_entries=pool_files.entries_in):
        listed = list_entries(path)
        for step in steps[before:after] if path.endswith(folder) else ():
            step()
        return listed

    monkeypatch.setattr(pool_files, "entries_in", list_then_move)
    files.scan(fresh=False)

    counted = sorted([*files.waiting.values(), *allocation.running])
    assert counted == ([second] if after > 2 else [first, second])
    backlog = Counter(entry.size for entry in files.waiting.values())
    assert packing.decide(BUNDLE, backlog, [allocator._offer(allocation, time.time())]).requests == []


def cache_listings(monkeypatch, *folders):
    """They stay as they are now, until this host refreshes them."""
    cached, listing = {folder: filesystem.listing(folder) for folder in folders}, filesystem.listing
    monkeypatch.setattr(filesystem, "listing", lambda folder: cached[folder] if folder in cached else listing(folder))
    monkeypatch.setattr(filesystem, "refresh", lambda folder: cached.pop(folder, None))


def test_an_old_listing_does_not_bring_back_what_a_closed_allocation_has_run(monkeypatch):
    files, allocation, first, second = bundle_of_two()
    cache_listings(monkeypatch, allocation.waiting_folder)
    for step in steps_of(allocation, first):
        step()
    allocation.close()
    for _ in range(2):
        files.scan(fresh=False)
        assert list(files.waiting.values()) == [second] and not files.open


def slurm_with_bundles(monkeypatch, count):
    """Its queue is always empty. Returns the backend, and the open allocations of as many bundles."""
    engine = SlurmEngine(bundle=2, max_submit_rate=None)
    engine.system_call = lambda command, stdin: ([b"7"] if command[0] == "sbatch" else [], [], 0)
    backend, wanted = backend_of(engine), Resources(engine.default_rqmt)
    resources = backend.place(Request(wanted, asked=wanted)).resources
    backend.start()
    backend.submit(Submission("job.run", "run", range(1, 2 * count + 1), ["sis"], "engine", resources))
    files = PoolFiles()
    files.scan(fresh=False)
    assert len(files.open) == count
    monkeypatch.setattr(allocator.Allocator, "send_in_background", lambda self: None)
    return backend, files


def look_after_their_end(backend):
    backend.batch.home.queue.renewed()
    backend.watcher._advance()


def test_allocations_whose_work_old_listings_hide_have_not_failed(monkeypatch, caplog):
    backend, files = slurm_with_bundles(monkeypatch, 3)
    cache_listings(
        monkeypatch, f"{files.folder}/waiting", f"{files.folder}/open", *(one.folder for one in files.open.values())
    )
    for allocation, entry in zip(2 * list(files.open.values()), files.waiting.values(), strict=True):
        begin(allocation)
        for step in steps_of(allocation, entry):
            step()
    look_after_their_end(backend)
    assert "no further allocation" not in caplog.text and len(list(pool_files.all_allocations())) == 3


@pytest.mark.parametrize("were_submitted", [True, False])
def test_allocations_that_never_began_have_failed_only_if_they_were_submitted(monkeypatch, caplog, were_submitted):
    backend, _ = slurm_with_bundles(monkeypatch, 3)
    for allocation in () if were_submitted else backend.watcher._view(None).files.open.values():
        allocation.write_request(allocation.request._replace(receipt=None))
    monkeypatch.setattr(ProcessId, "is_alive", lambda self: False)
    look_after_their_end(backend)
    assert ("no further allocation" in caplog.text) == were_submitted


def test_a_limit_is_known_although_the_manager_died_before_it_wrote_the_receipt():
    _, allocation, first, _ = bundle_of_two()
    allocation.record(Event.now(pool_files.STOPPING, first, pool_files.OUT_OF_MEMORY))
    handle = Handle("job.run", 1, used=[str(Run(allocation.id, first.token, "slurm-7_1.0"))])
    assert backend_of(SlurmEngine()).ending(handle).usage() == {"out_of_memory": True}
