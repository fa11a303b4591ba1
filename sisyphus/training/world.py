"""Joins the ranks of a training, whichever launcher started them, and gives each its device.

A bare srun or mpirun names no master, so their ranks find it through a file in their common working directory. A host
name may not resolve, and a port derived from the job's id may be taken.
"""

import atexit
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import signal
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, TCPStore, rendezvous  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sisyphus import runtime
from sisyphus.base import filesystem, versioned_json, visible_gpus
from sisyphus.base.errors import UserError, UserTypeError
from sisyphus.base.process import host_name
from sisyphus.model import task_context
from sisyphus.model.parallel import GROUPS, PARALLEL_VARIABLE, Parallel, from_variable, resolved
from sisyphus.rendezvous import addresses
from sisyphus.training import agreement, launch, triggers
from sisyphus.training.launch import Place

# Each launcher's variables that are the same on all ranks of one launch, and differ between two.
_LAUNCH_IDS = (
    ("OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")),
    ("SLURM_STEP_ID", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
)
_REMEDY = "Set MASTER_ADDR and MASTER_PORT to rank 0's address and a free port, on every rank."
_DEFAULT_TIMEOUT = timedelta(minutes=30)
_GLOO_PATIENCE_S = 10


@dataclasses.dataclass(frozen=True)
class World:
    """This process among the ranks. `mesh` has the dimensions "pipe", "data" and "model"."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    mesh: DeviceMesh

    @property
    def data_rank(self) -> int:
        return self.mesh.get_local_rank("data")

    @property
    def data_size(self) -> int:
        return self.mesh.size(GROUPS.index("data"))


_world: World | None = None


def init(parallel: Parallel | None = None, *, backend: str | None = None, timeout: float | None = None) -> World:
    """Sets up the device, the process group, its parallel groups, and logging. A second call returns the same.

    `parallel` applies unless the job has one. `timeout` is how many seconds a rank waits for the others.
    """
    global _world
    if _world is not None and dist.is_initialized():
        return _world
    if not isinstance(parallel, Parallel | None):
        raise UserTypeError(f"training.init got {parallel!r} as parallel. Give a Parallel, as in Parallel(model=2).")
    if os.environ.get(PARALLEL_VARIABLE):
        parallel = from_variable(os.environ[PARALLEL_VARIABLE])
    place = launch.place()
    triggers.take_note_of(signal.SIGUSR1)
    atexit.register(_wait_for_gloo)
    device = _choose_device(place.local_rank)
    limit = None if timeout is None else timedelta(seconds=float(timeout))
    if not dist.is_initialized():
        _join(place, device, backend, limit)
    agreement.set_timeout(limit)
    _log_by_rank(dist.get_rank())
    mesh = _mesh(parallel or Parallel(), device, limit)
    agreement.gathered(None)  # rank 0 hosts the store, so it must not end while others still make their groups
    _world = World(dist.get_rank(), dist.get_world_size(), place.local_rank, device, mesh)
    return _world


def current_world() -> World:
    """For the helpers. They also serve a script that is alone, or has made its process group itself."""
    if not dist.is_initialized() and launch.place().world_size > 1:
        raise UserError("This is one of several ranks, which have not met yet. Call training.init() first.")
    return init()


def _join(place: Place, device: torch.device, backend: str | None, timeout: timedelta | None) -> None:
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    options: dict[str, Any] = {"rank": place.rank, "world_size": place.world_size, "timeout": timeout}
    if backend == "nccl":
        options["device_id"] = device
    context = task_context.current()
    if context is not None and len(context.hosts) > 1 and "MASTER_ADDR" not in os.environ:
        env = runtime.rendezvous().env
        os.environ.update({name: value for name, value in env.items() if "MASTER" in name or "IFNAME" in name})
    with _rank_0_store(place, timeout or _DEFAULT_TIMEOUT) as store:
        if device.type == "cuda" and "nccl" in backend:
            _refuse_shared_gpus(store, place, device)
        dist.init_process_group(backend, store=store, **options)
    if backend == "gloo":  # its threads may abort a Python that is shutting down; NCCL would wait for a lost peer
        atexit.register(_leave)


@contextlib.contextmanager
def _rank_0_store(place: Place, timeout: timedelta) -> Iterator[Any]:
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
def _store_of_launch(place: Place, timeout: timedelta) -> Iterator[TCPStore]:
    stem = os.path.abspath(f".uphill-meeting.{_launch_id(place)}")
    own = addresses.own_addresses()
    entries = [f"{stem}.{rank}" for rank in range(1, place.world_size)]
    try:
        if place.rank == 0:
            store = TCPStore(addresses.LOOPBACK, 0, place.world_size, True, timeout, wait_for_workers=False)
            others = [record["addresses"] for record in _awaited(entries, timeout)]
            address = addresses.master_address(own, [(one, addresses.candidates(own, one)) for one in others])
            filesystem.write_atomically(f"{stem}.0", versioned_json.encode({"address": address, "port": store.port}))
        else:
            filesystem.write_atomically(f"{stem}.{place.rank}", versioned_json.encode({"addresses": own}))
            (master,) = _awaited([f"{stem}.0"], timeout)
            address = master["address"]
            store = TCPStore(address, master["port"], place.world_size, False, timeout)
        if interface := addresses.interface_towards(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        store.set(f"uphill/met/{place.rank}", "")
        if place.rank == 0:
            store.wait([f"uphill/met/{rank}" for rank in range(place.world_size)])
        yield store
    finally:
        filesystem.remove(f"{stem}.{place.rank}")


def _launch_id(place: Place) -> str:
    variables = next((ids for marker, ids in _LAUNCH_IDS if marker in os.environ), None)
    if variables is None:
        raise UserError(f"This is rank {place.rank} of {place.world_size}, but no launcher names a master. {_REMEDY}")
    return hashlib.sha256(repr([os.environ.get(name) for name in variables]).encode()).hexdigest()[:16]


def _awaited(paths: list[str], timeout: timedelta) -> list[dict[str, Any]]:
    folder = os.path.dirname(paths[0])
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := set(map(os.path.basename, paths)) - filesystem.listing(folder):
        if time.monotonic() > deadline:
            ranks = sorted(int(name.rpartition(".")[2]) for name in missing)
            raise UserError(f"The ranks {ranks} did not appear in {folder}, which they may not share. {_REMEDY}")
        time.sleep(0.05)
        filesystem.refresh(folder)
    return [versioned_json.read(path, dict) or {} for path in paths]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _wait_for_gloo() -> None:
    """A thread of Gloo frees a collective's tensors after the caller has gone on, and needs the GIL for that.

    If Python has begun to shut down by then, the process aborts. Destroying the group would join the threads, but
    not while a model or a mesh refers to it.
    """
    deadline = time.monotonic() + _GLOO_PATIENCE_S
    with contextlib.suppress(psutil.Error):
        while time.monotonic() < deadline:
            time.sleep(0.01)  # first, so that one which waits for the GIL gets it
            if not any(_is_running_for_gloo(thread.id) for thread in psutil.Process().threads()):
                return


def _is_running_for_gloo(thread_id: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):  # only Linux shows threads as processes
        thread = psutil.Process(thread_id)
        return "gloo" in thread.name() and thread.status() == psutil.STATUS_RUNNING
    return False


def _log_by_rank(rank: int) -> None:
    """Does nothing if the script has set up logging."""
    level = logging.INFO if rank == 0 else logging.WARNING
    logging.basicConfig(level=level, format=f"%(asctime)s [rank {rank}] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")


def _mesh(parallel: Parallel, device: torch.device, timeout: timedelta | None) -> DeviceMesh:
    # Rank 0's view counts, so that unequal nodes still agree.
    hosts = agreement.gathered(host_name())
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or hosts.count(hosts[0]))
    sizes = agreement.by_first_rank(lambda: resolved(parallel, len(hosts), per_node, _gigabytes(device, per_node)))
    shape = tuple(getattr(sizes, name) for name in GROUPS)
    if timeout is None and not sizes.backends:
        return init_device_mesh(device.type, shape, mesh_dim_names=GROUPS)
    # That is quicker with NCCL, but takes no timeout, and in old releases of torch no backends.
    ranks = torch.arange(len(hosts), dtype=torch.int, device="cpu").view(shape)
    groups = [_own_group(ranks, name, sizes.backends, timeout) for name in GROUPS]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=GROUPS)


def _own_group(ranks: torch.Tensor, name: str, backends: Mapping[str, str], timeout: timedelta | None) -> Any:
    dimension = GROUPS.index(name)
    members = ranks.movedim(dimension, -1).reshape(-1, ranks.size(dimension)).tolist()
    own, _ = dist.new_subgroups_by_enumeration(members, timeout, backends.get(name))  # type: ignore[no-untyped-call]
    return own


def _gigabytes(device: torch.device, per_node: int) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory) / 1024**3
    return psutil.virtual_memory().total / per_node / 1024**3


def _choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if dist.is_initialized():  # the script has set itself up
        return torch.device("cuda", torch.cuda.current_device())
    device = torch.device("cuda", local_rank % torch.cuda.device_count())  # a launcher may show each rank only its own
    torch.cuda.set_device(device)
    return device


def _refuse_shared_gpus(store: Any, place: Place, device: torch.device) -> None:
    """All ranks call it. One that sees a single GPU cannot tell by itself whether that is its own."""
    store.set(f"gpu/{place.rank}", json.dumps([_gpu_identity(device), place.local_rank]))
    ranks_on: dict[tuple[Any, ...], dict[int, int]] = {}
    for rank, entry in enumerate(store.multi_get([f"gpu/{rank}" for rank in range(place.world_size)])):
        identity, local_rank = json.loads(entry)
        # By local rank, since torchrun's store may still have the same process under its rank from before a restart.
        ranks_on.setdefault(tuple(identity), {})[local_rank] = rank
    for (host, index, *_), ranks in ranks_on.items():
        if len(ranks) > 1:
            store.set(f"refused/{place.rank}", "")
            if place.rank == 0:  # the store ends with it
                store.wait([f"refused/{rank}" for rank in range(place.world_size)])
            raise UserError(
                f"The ranks {list(ranks.values())} would share cuda:{index} on {host}, which NCCL cannot do. Ask for a "
                'GPU for each rank, or start fewer ranks. To share on purpose, call training.init(backend="gloo").'
            )


def _gpu_identity(device: torch.device) -> list[Any]:
    # Under srun, each rank's own GPU may be number 0. Old releases of torch tell no UUID.
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None) or os.environ.get("SLURM_LOCALID")
    return [host_name(), device.index, str(uuid), *map(os.environ.get, visible_gpus.VARIABLES)]
