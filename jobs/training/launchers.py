"""Has torchrun, mpirun or srun start a node's ranks. Each starts a shim, which gets the rank from its supervisor."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sisyphus import global_settings as gs
from sisyphus.backend.adapter import active_node
from sisyphus.base import visible_gpus
from sisyphus.base.errors import UserError
from sisyphus.base.invocation import PACKAGE_FOLDER
from sisyphus.jobs.recovery import awaited, own_context
from sisyphus.store.gang_files import GenerationFiles
from sisyphus.worker import rank_shim
from sisyphus.worker.processes import LAUNCHER, MPI_AGENT, ProcessSpec, mpi_daemon_key, workers_path

_PATIENCE_S = 2  # a launcher fails when a rank does, and the rank says more
_WOULD_MISLEAD_MPIRUN = ("SLURM_", "SGE_", "PE_HOSTFILE", "PBS_", "LSB_")
_GPU_LISTS = (*visible_gpus.VARIABLES, "GPU_DEVICE_ORDINAL")
_BINDS_GPUS = ("--gpu-bind", "--tres-bind", "--gpus-per-task", "--tres-per-task", "--ntasks-per-gpu")
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


class Launch(NamedTuple):
    ranks: list[ProcessSpec]  # this node's
    env: dict[str, str]  # what they have in common
    args: list[str]  # the user's, for the launcher
    python: str  # one that has torch
    gpus: int  # on each node
    grace_s: float


def processes(launcher: str, launch: Launch) -> list[ProcessSpec]:
    """What this node's supervisor is to run."""
    if launcher == "direct":
        return [spec._replace(is_python=spec.argv[0] == launch.python) for spec in launch.ranks]
    first = own_context().node_rank * len(launch.ranks)
    ranks = [spec._replace(launched_as=first + local) for local, spec in enumerate(launch.ranks)]
    return _LAUNCHERS[launcher](launch._replace(ranks=ranks))


def _torchrun(launch: Launch) -> list[ProcessSpec]:
    context = own_context()
    argv = [
        *(launch.python, "-m", "torch.distributed.run", "--rdzv-backend=static", "--max-restarts=0", "--no-python"),
        f"--nnodes={len(context.hosts)}",
        f"--nproc-per-node={len(launch.ranks)}",
        f"--node-rank={context.node_rank}",
        f"--master-addr={launch.env['MASTER_ADDR']}",
        f"--master-port={launch.env['MASTER_PORT']}",
        f"--rdzv-id={launch.env['TORCHELASTIC_RUN_ID']}",
        *([f"--local-addr={launch.env['MASTER_ADDR']}"] if context.node_rank == 0 else []),
        *launch.args,
        *_shim("RANK", launch),
    ]
    # A variable, because older releases of torch would refuse the option.
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(launch.grace_s) + 1), **launch.env}
    return [*launch.ranks, _launcher(f"torchrun {context.node_rank}", argv, env)]


def _srun(launch: Launch) -> list[ProcessSpec]:
    context, per_node = own_context(), len(launch.ranks)
    # Unless the user asks, a rank keeps all GPUs of its node: NCCL fails if a binding hides its peers' from it.
    is_bound = any(word.startswith(_BINDS_GPUS) for word in launch.args)
    left_to_slurm = ("SLURM_", *_GPU_LISTS) if is_bound else ("SLURM_",)
    ranks = [spec._replace(env=_without(spec.env, left_to_slurm)) for spec in launch.ranks]
    if context.node_rank != 0:
        return ranks
    argv = [
        *(_program("srun", "Slurm's client", launch), "--overlap", "--export=ALL", "--input=none"),
        *("--kill-on-bad-exit=0", "--wait=0"),  # stopping the other ranks is ours
        f"--ntasks={len(context.hosts) * per_node}",
        f"--cpus-per-task={max(1, int((context.exclusive_cpus or context.cpus) // per_node))}",
        "--distribution=arbitrary",  # the roster's order, and not Slurm's
        f"--nodelist={','.join(name for name in context.node_names for _ in range(per_node))}",
        *(["--gpu-bind=none"] if launch.gpus and not is_bound else []),
        *launch.args,
        *_shim("SLURM_PROCID", launch),
    ]
    env = _without(launch.env, ("SLURM_", *_GPU_LISTS)) | dict(active_node().launcher_variables())
    return [*ranks, _launcher("srun", argv, env)]


def _mpirun(launch: Launch) -> list[ProcessSpec]:
    """Open MPI's. Its daemons are started by the supervisors, so it needs neither ssh nor the scheduler."""
    context, mpirun = own_context(), _program("mpirun", "Open MPI", launch)
    hosts = ["localhost" if host == context.hosts[0] else f"node-{context.hosts.index(host)}" for host in context.hosts]
    interfaces = _mpi_interfaces(launch)
    ranks = [spec._replace(env={"PYTHONPATH": "", **interfaces, **spec.env}) for spec in launch.ranks]
    env = _mpi_parameters() | interfaces | _without(launch.env, _WOULD_MISLEAD_MPIRUN)
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.path.dirname(mpirun), env.get("PATH", "")])
    env["PYTHONPATH"] = os.path.dirname(PACKAGE_FOLDER)  # for the agent
    if context.node_rank == 0:
        placing = ["--map-by", "seq", "--host", ",".join(host for host in hosts for _ in ranks)]
        argv = [mpirun, "--allow-run-as-root", "--leave-session-attached", "--stdin", "none", *placing]
        argv += ["-n", str(len(hosts) * len(ranks)), *launch.args, *_shim("OMPI_COMM_WORLD_RANK", launch)]
        return [*ranks, _launcher("mpirun", argv, env)]
    if hosts.index(hosts[context.node_rank]) != context.node_rank:
        return ranks  # another node on this host has the daemon
    command = awaited(GenerationFiles(context.board), mpi_daemon_key(hosts[context.node_rank]))
    return [*ranks, _launcher(f"mpirun {context.node_rank}", ["sh", "-c", command], env)]


def _mpi_parameters() -> dict[str, str]:
    """Open MPI 4 reads the first kind. Open MPI 5 leaves starting to PRRTE, which reads the second."""
    of_agent = {
        "agent": f"{os.path.basename(sys.executable)} -m {MPI_AGENT}",
        "no_tree_spawn": "1",
        "pass_environ_mca_params": "0",  # each node has its own interface
    }
    return {
        "OMPI_MCA_plm": "rsh",
        **{f"OMPI_MCA_plm_rsh_{name}": value for name, value in of_agent.items()},
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_if_base_do_not_resolve": "1",
        "OMPI_MCA_odls_base_sigkill_timeout": "0",
        "PRTE_MCA_plm": "ssh",
        **{f"PRTE_MCA_plm_ssh_{name}": value for name, value in of_agent.items()},
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }


def _mpi_interfaces(launch: Launch) -> dict[str, str]:
    interface, chosen = own_context().interface, " ".join([*launch.args, *launch.env])
    chosen = chosen.replace("prte_if_", "oob_tcp_if_")  # Open MPI 5 takes either name, but not two values
    layers = (layer for layer in ("oob_tcp_if", "btl_tcp_if") if layer not in chosen)
    return {} if interface is None else {f"OMPI_MCA_{layer}_include": interface for layer in layers}


def _shim(rank_variable: str, launch: Launch) -> list[str]:
    arguments = [own_context().meeting, rank_variable, str(len(launch.ranks)), str(gs.RENDEZVOUS_TIMEOUT)]
    return [sys.executable, "-I", "-S", rank_shim.__file__, *arguments]


def _launcher(name: str, argv: list[str], env: dict[str, str]) -> ProcessSpec:
    return ProcessSpec(name, argv, env, os.getcwd(), LAUNCHER, patience_s=_PATIENCE_S)


def _program(name: str, package: str, launch: Launch) -> str:
    """One from a module or conda outranks the system's, which the cleaned PATH of every task has."""
    of_task = [*launch.env.get("PATH", "").split(os.pathsep), *map(os.path.dirname, (launch.python, sys.executable))]
    own = [folder for folder in of_task if folder not in _SYSTEM_FOLDERS]
    folders = [folder for folder in (*own, *workers_path().split(os.pathsep), *of_task) if folder]
    if name == "mpirun":  # MPICH and Intel MPI have one too, which takes other options
        folders.sort(key=lambda folder: folder not in _SYSTEM_FOLDERS and os.path.exists(f"{folder}/mpiexec.hydra"))
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        host = own_context().hosts[own_context().node_rank]
        raise UserError(f'launcher="{name}" finds no {name} on {host}. Install {package} there, or add it to PATH.')
    return found


def _without(env: dict[str, str], prefixes: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(tuple(prefixes))}


_LAUNCHERS: dict[str, Callable[[Launch], list[ProcessSpec]]] = {"torchrun": _torchrun, "srun": _srun, "mpirun": _mpirun}
