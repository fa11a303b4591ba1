"""Brings the ranks to rank 0's store.

A bare srun or mpirun names no master, so their ranks find it through a file in their common working directory. A host
name may not resolve, and a port derived from the job's id may be taken.
"""

import contextlib
import datetime
import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any

from torch.distributed import HashStore, PrefixStore, TCPStore, rendezvous  # type: ignore[attr-defined]

from sisyphus._errors import UserError
from sisyphus.rendezvous import _addresses
from sisyphus.store import _files, _records
from sisyphus.training._launch import Place

# Each launcher's variables that are the same on all ranks of one launch, and differ between two.
_LAUNCH_IDS = (
    ("OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")),
    ("SLURM_STEP_ID", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
)
_REMEDY = "Set MASTER_ADDR and MASTER_PORT to rank 0's address and a free port, on every rank."


@contextlib.contextmanager
def store(place: Place, timeout: datetime.timedelta) -> Iterator[Any]:
    if place.world_size == 1:
        yield HashStore()
    elif os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        named, _, _ = next(rendezvous("env://", place.rank, place.world_size, timeout=timeout))
        named.set_timeout(timeout)
        yield PrefixStore("default_pg", named)  # as torch does, since the store may be torchrun's
    else:
        with _store_of_launch(place, timeout) as found:
            yield found


@contextlib.contextmanager
def _store_of_launch(place: Place, timeout: datetime.timedelta) -> Iterator[TCPStore]:
    stem = os.path.abspath(f".uphill-meeting.{_launch_id(place)}")
    own = _addresses.own_addresses()
    entries = [f"{stem}.{rank}" for rank in range(1, place.world_size)]
    try:
        if place.rank == 0:
            store = TCPStore(_addresses.LOOPBACK, 0, place.world_size, True, timeout, wait_for_workers=False)
            others = [record["addresses"] for record in _awaited(entries, timeout)]
            address = _addresses.master_address(own, [(one, _addresses.candidates(own, one)) for one in others])
            _files.write_atomically(f"{stem}.0", _records.encode({"address": address, "port": store.port}))
        else:
            _files.write_atomically(f"{stem}.{place.rank}", _records.encode({"addresses": own}))
            (master,) = _awaited([f"{stem}.0"], timeout)
            address = master["address"]
            store = TCPStore(address, master["port"], place.world_size, False, timeout)
        if interface := _addresses.interface_towards(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        store.set(f"uphill/met/{place.rank}", "")
        if place.rank == 0:
            store.wait([f"uphill/met/{rank}" for rank in range(place.world_size)])
        yield store
    finally:
        _files.remove(f"{stem}.{place.rank}")


def _launch_id(place: Place) -> str:
    variables = next((ids for marker, ids in _LAUNCH_IDS if marker in os.environ), None)
    if variables is None:
        raise UserError(f"This is rank {place.rank} of {place.world_size}, but no launcher names a master. {_REMEDY}")
    return hashlib.sha256(repr([os.environ.get(name) for name in variables]).encode()).hexdigest()[:16]


def _awaited(paths: list[str], timeout: datetime.timedelta) -> list[dict[str, Any]]:
    folder = os.path.dirname(paths[0])
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := set(map(os.path.basename, paths)) - _files.listing(folder):
        if time.monotonic() > deadline:
            ranks = sorted(int(name.rpartition(".")[2]) for name in missing)
            raise UserError(f"The ranks {ranks} did not appear in {folder}, which they may not share. {_REMEDY}")
        time.sleep(0.05)
        _files.refresh(folder)
    return [_records.read(path, dict) or {} for path in paths]
