"""A PyTorch training on any number of nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sisyphus import global_settings as gs
from sisyphus import runtime
from sisyphus.backend import containers
from sisyphus.base import invocation, notices, settings_files, units
from sisyphus.base.errors import BadValue
from sisyphus.base.units import MOST_IN_A_COUNT
from sisyphus.delayed_ops import DelayedBase
from sisyphus.job_path import Path
from sisyphus.jobs import script_arguments
from sisyphus.jobs.recovery import CheckpointPattern, RecoverableJob, Recovery, own_context, thread_variables
from sisyphus.jobs.script_arguments import Accumulation, Placeholder, Unhashed, check_variables, plain_number
from sisyphus.jobs.selection.checkpointed import CheckpointTraits
from sisyphus.jobs.training.sizes import Shape, usable_sizes
from sisyphus.model import frozen_code
from sisyphus.model.environment import warn_of_secrets
from sisyphus.model.parallel import PARALLEL_VARIABLE, Parallel, hashed_fields, resolved, to_variable
from sisyphus.model.traits import traits_of
from sisyphus.store.job_folder import folder_of
from sisyphus.task import Task

if TYPE_CHECKING:
    from sisyphus.worker.processes import ProcessSpec

LAUNCHERS = ("direct", "torchrun", "srun", "mpirun")
# With how each names its checkpoints. Those of Lightning's callback have the default layout.
_FRAMEWORKS = {
    "hf": CheckpointPattern("checkpoint-{step}", complete=["trainer_state.json", "rng_state_{rank}.pth"]),
    "lightning": None,
}
_CHOICES = {"framework": tuple(_FRAMEWORKS), "metrics_from": ("tensorboard",)}
_ATTACH = f"{invocation.PACKAGE_FOLDER}/training/frameworks/attach.py"
_UNHASHED = (
    *("rqmt", "launcher", "launcher_args", "python", "env", "debug"),
    *("min_nodes", "spare_nodes", "recover", "checkpoints", "resume_args", "done_file", "chain"),
    *("framework", "metrics_from"),
)


def _check_arguments(given: Mapping[str, Any]) -> None:
    _check_program(given["script"], given["module"])
    for name in ("nodes", "procs_per_node"):
        if type(plain_number(given[name])) is not int or not 1 <= given[name] <= MOST_IN_A_COUNT:
            raise BadValue(
                f"TrainingJob got {name}={given[name]!r}. Give a whole number from 1 up to {MOST_IN_A_COUNT}."
            )
    nodes, rqmt, launcher = given["nodes"], given["rqmt"] or {}, given["launcher"]
    if rqmt.get("nodes", nodes) != nodes:
        raise BadValue(f'TrainingJob got rqmt["nodes"]={rqmt["nodes"]!r} but nodes={nodes}. Set only nodes=.')
    if "min_nodes" in rqmt:
        raise BadValue('TrainingJob got rqmt["min_nodes"]. Give it as an argument, as in min_nodes=2.')
    if launcher not in LAUNCHERS:
        raise BadValue(f"TrainingJob has no launcher {launcher!r}. Choose from: {', '.join(LAUNCHERS)}.")
    if given["launcher_args"] and launcher == "direct":
        raise BadValue('TrainingJob got launcher_args, but launcher="direct" takes none. Choose another launcher.')
    if not isinstance(given["parallel"], Parallel | None):
        raise BadValue(f"TrainingJob got parallel={given['parallel']!r}. Write it as in Parallel(model=2).")
    if not isinstance(given["init_from"], DelayedBase | str | os.PathLike | None):
        raise BadValue(
            f"TrainingJob got a {type(given['init_from']).__name__} as init_from. "
            "Give a checkpoint, as in old.last_checkpoint or old.checkpoint(1000)."
        )
    _check_roles(given["init_roles"], given["init_from"])
    for name, choices in _CHOICES.items():
        if given[name] is not None and given[name] not in choices:
            raise BadValue(f"TrainingJob got {name}={given[name]!r}. Choose from: {', '.join(choices)}.")
    if given["framework"] and given["metrics_from"]:
        raise BadValue("TrainingJob got both framework and metrics_from, but the first records the metrics. Keep that.")
    if given["framework"] and given["init_roles"] and {*given["init_roles"]} != {"model"}:
        raise BadValue(
            f"TrainingJob got init_roles={given['init_roles']!r}, but a framework restores either all or the model "
            'alone. Give ["model"], or leave it out.'
        )
    for argument in ("env", "hashed_env"):
        check_variables(argument, given[argument], "TrainingJob", script_arguments.RANK_VARIABLES)
    if twice := sorted({*(given["env"] or {})} & {*(given["hashed_env"] or {})}):
        raise BadValue(f"TrainingJob got {twice[0]} in both env and hashed_env. Keep one.")


def _check_roles(roles: Any, init_from: Any) -> None:
    if roles is None:
        return
    are_names = isinstance(roles, list | tuple) and all(isinstance(r, str) and re.fullmatch(r"[^,]+", r) for r in roles)
    if not are_names or not roles:
        raise BadValue(f'TrainingJob got init_roles={roles!r}. Give a list of names, as in init_roles=["model"].')
    if init_from is None:
        raise BadValue("TrainingJob got init_roles, which says what to load from init_from. Give that as well.")


def _check_program(script: Any, module: Any) -> None:
    if (script is None) == (module is None):
        raise BadValue('TrainingJob needs either a script or a module, as in module="pkg.train", and not both.')
    if not isinstance(script, DelayedBase | str | os.PathLike | None):
        raise BadValue(
            f"TrainingJob got a {type(script).__name__} as its script. Give a path, as in tk.hashed_code(...)."
        )
    if not isinstance(module, str | None):
        raise BadValue(f'TrainingJob got {module!r} as its module. Give its name as a string, as in "pkg.train".')


class TrainingJob(RecoverableJob):
    """Runs a script, or a module, once per rank with torchrun's variables set.

    docs/reference/training-job.md has the details.

    The id depends on the script, `args` and the number of ranks, and on `hashed_env`, `init_from`, `init_roles`
    and `parallel` where they are set.
    """

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    OUT_DIR = Placeholder("OUT_DIR")
    NODES = Placeholder("NODES")
    PROCS_PER_NODE = Placeholder("PROCS_PER_NODE")
    LAST_CHECKPOINT = Placeholder("LAST_CHECKPOINT")

    # Jobs that were saved before these existed have none of their own.
    min_nodes: int | None = None
    launcher_args: Sequence[Any] = ()
    resume_args: Sequence[Any] = ()
    init_from: Any = None
    init_roles: Sequence[str] | None = None
    framework: str | None = None
    metrics_from: str | None = None
    parallel: Parallel | None = None
    _cwd: str | None = None  # of the ranks; by default the job's work/

    def __init__(
        self,
        script: Path | str | None = None,
        args: Sequence[Any] = (),
        *,
        module: str | None = None,
        nodes: int = 1,
        procs_per_node: int = 1,
        rqmt: Mapping[str, Any] | None = None,
        launcher: str = "direct",
        python: Path | str | None = None,
        env: Mapping[str, Any] | None = None,
        hashed_env: Mapping[str, Any] | None = None,
        launcher_args: Sequence[Any] = (),
        spare_nodes: int = 0,
        recover: Recovery | None = None,
        checkpoints: CheckpointPattern | None = None,
        resume_args: Sequence[Any] = (),
        done_file: str | None = None,
        chain: int = 1,
        init_from: Path | str | None = None,
        parallel: Parallel | None = None,
        debug: bool = False,
        min_nodes: int | None = None,
        init_roles: Sequence[str] | None = None,
        framework: str | None = None,
        metrics_from: str | None = None,
    ) -> None:
        _check_arguments(locals())
        self.script = _as_path(script)
        self.module = module
        self.args = script_arguments.normalised(args)
        self.nodes = int(nodes)
        self.min_nodes = plain_number(min_nodes)
        self.procs_per_node = int(procs_per_node)
        self.rqmt = {"cpu": self.procs_per_node, **(rqmt or {})}
        self.launcher = launcher
        self.python = python
        self.env = {**(env or {}), **(hashed_env or {})}
        warn_of_secrets(self.env, "TrainingJob")
        self.launcher_args = script_arguments.normalised(launcher_args, "launcher_args")
        self.resume_args = script_arguments.normalised(resume_args, "resume_args")
        self.init_from = _as_path(init_from)
        self.init_roles = init_roles and sorted({*init_roles})
        self.framework, self.metrics_from = framework, metrics_from
        self.parallel = parallel
        if checkpoints is None and framework is not None:
            checkpoints = _FRAMEWORKS[framework]
        self._set_up_recovery(recover, checkpoints, done_file, spare_nodes, chain, debug)
        if parallel is None or parallel.mode != "heuristic":  # that needs rqmt, which may still be edited
            self._usable_sizes()

    @staticmethod
    def accumulation(steps: int) -> DelayedBase:
        """For `args`: `steps` on all nodes, and on fewer as many more as keep the global batch the same."""
        return Accumulation(steps)

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        if cls.__init__ is not TrainingJob.__init__:
            return super().hash(parsed_args)  # a subclass with parameters of its own is hashed by those
        script, module, nodes, procs = (parsed_args[name] for name in ("script", "module", "nodes", "procs_per_node"))
        _check_arguments(parsed_args)
        args = [arg for arg in script_arguments.normalised(parsed_args["args"]) if not isinstance(arg, Unhashed)]
        program = {"script": _as_path(script)} if module is None else {"module": module}
        parallel = parsed_args["parallel"]
        if_set = {
            "hashed_env": script_arguments.normalised_variables(parsed_args["hashed_env"]) or None,
            "init_from": _as_path(parsed_args["init_from"]),
            "init_roles": parsed_args["init_roles"] and sorted({*parsed_args["init_roles"]}),
            "parallel": (parallel and hashed_fields(parallel)) or None,
        }
        later = {name: value for name, value in if_set.items() if value is not None}
        return super().hash({**program, "args": args, "world_size": int(nodes) * int(procs), **later})

    def tasks(self) -> Iterator[Task]:
        sizes = self._usable_sizes()
        self._warn_of_shared_gpus()
        self._warn_of_cold_starts()
        if self.metrics_from is not None and importlib.util.find_spec("tensorboard") is None:
            raise BadValue(
                f'metrics_from="tensorboard" needs the package tensorboard, which {sys.executable} does not have. '
                "Install it there, or Uphill with its extra [tensorboard]."
            )
        yield self._task({**self.rqmt, "nodes": self.nodes}, ["srun"] if self.launcher == "srun" else [], sizes)

    def _usable_sizes(self) -> list[int]:
        full = Shape(self.nodes, self.procs_per_node, self._groups(), self._accumulations())
        return usable_sizes(full, self.min_nodes, self._mode, self.launcher, self.parallel)

    def _accumulations(self) -> list[int]:
        given = [self.args, self.resume_args, self.launcher_args, self.env]
        return sorted({one.steps for one in script_arguments.parts_of_kind(Accumulation, given)})

    def _warn_of_shared_gpus(self) -> None:
        gpus = units.number_in(self.rqmt.get("gpu") or 0) or 0
        if 0 < gpus < self.procs_per_node and not invocation.in_worker() and not self._names_gloo():
            message = (
                f"TrainingJob has procs_per_node={self.procs_per_node} but gpu={gpus:g}, so ranks would share a GPU, "
                "which NCCL cannot do. Ask for a GPU for each rank, or start fewer ranks. "
                'To share on purpose, use backend="gloo" in the script.'
            )
            notices.warn("shared GPU", message, self._sis_origin)

    def _warn_of_cold_starts(self) -> None:
        obstacle = "an image" if self.rqmt.get("image") else self.launcher != "direct" and f'launcher="{self.launcher}"'
        if obstacle and self.recover is not None and self.recover.standby and not invocation.in_worker():
            message = (
                f"TrainingJob has standby=True, but ranks have no standbys with {obstacle}, so every start will be "
                "cold. Drop one of them."
            )
            notices.warn("no standbys", message, self._sis_origin)

    def _names_gloo(self) -> bool:
        """The script picks its backend only once it runs, so its text and its arguments must tell."""
        files = traits_of(self).scripts()
        if self.module is not None and (folder := _recipe_folder(self.module)):
            files.append(os.path.join(folder, *self.module.split(".")) + ".py")
        texts = [text for text in (*self.args, *self.env.values()) if isinstance(text, str)]
        for file in files:
            with contextlib.suppress(OSError), open(file, errors="replace") as source:
                texts.append(source.read())
        return any(re.search(r"""(^|["'=])gloo($|["'])""", text) for text in texts)

    def run(self) -> None:
        from sisyphus.jobs.training.event_files import EventFiles

        if self.metrics_from is None or own_context().node_rank != 0:
            self._run_processes(self._processes())
            return
        events = EventFiles(folder_of(self).path, self.out_dir.get_path())
        events.catch_up()  # before a fresh start moves the metrics aside
        self._run_processes(self._processes(), events.follow, lambda: events.follow(at_once=True))

    def _processes(self) -> list[ProcessSpec]:
        from sisyphus.jobs.training.launchers import Launch, processes
        from sisyphus.provenance import imports
        from sisyphus.worker.processes import ProcessSpec

        context, image = own_context(), self.rqmt.get("image")
        gpus, nodes = int(context.gpus), len(context.hosts)
        resume_point = self._resume_point(has_other_start=self.init_from is not None)
        start = resume_point or ("" if self.init_from is None or self.init_roles else str(self.init_from))
        with script_arguments.placeholders(**self._placeholders(nodes), LAST_CHECKPOINT=start):
            program = [frozen_code.staged(str(self.script))] if self.module is None else ["-m", self.module]
            args = script_arguments.texts([*self.args, *(self.resume_args if start else ())])
            launcher_args = script_arguments.texts(self.launcher_args)
            env = self._node_environment(resume_point, nodes)
        python = self._interpreter(default=context.python or ("python3" if image else sys.executable))
        argv = [python, "-u", *([_ATTACH, self.framework] if self.framework else []), *program, *args]
        chosen = [*context.chosen_variables, *self.env]
        ranks = []
        for local in range(self.procs_per_node):
            rank = context.node_rank * self.procs_per_node + local
            own = env | {"RANK": str(rank), "LOCAL_RANK": str(local)}
            command = containers.in_container(
                *imports.watched(argv, own, bool(image)), image, gpus > 0, job=self, chosen=chosen
            )
            ranks.append(ProcessSpec(f"rank {rank}", *command, self._cwd or os.getcwd()))
        grace_s = gs.STOP_GRACE_PERIOD if self.recover is None else self.recover.grace
        launch = Launch(ranks, env, launcher_args, sys.executable if image else python, gpus, grace_s)
        return processes(self.launcher, launch)

    def _ranks_per_checkpoint(self, nodes: int | None = None) -> int:
        return (nodes or self.nodes) * self.procs_per_node

    def _placeholders(self, nodes: int) -> dict[str, Any]:
        counts = {"NODES": nodes, "FULL_NODES": self.nodes, "PROCS_PER_NODE": self.procs_per_node}
        return {"OUT_DIR": self.out_dir.get_path(), **counts}

    def _groups(self) -> Parallel | None:
        """At the full size."""
        gpu_mem = self.rqmt.get("gpu_mem") if self.parallel else None
        world_size, gigabytes = self.nodes * self.procs_per_node, gpu_mem and units.gigabytes(gpu_mem)
        return self.parallel and resolved(self.parallel, world_size, self.procs_per_node, gigabytes)

    def _interpreter(self, default: str) -> str:
        """A relative path starts from the setup's folder, like the script's. A bare name is looked up in PATH."""
        name = default if self.python is None else str(self.python)
        return os.path.join(gs.BASE_DIR, name) if os.sep in name else name

    def _node_environment(self, resume_point: str, nodes: int) -> dict[str, str]:
        env = self._base_environment({**runtime.rendezvous().env, **self.env}, resume_point)
        env |= thread_variables(self.env, float(own_context().cpus) / self.procs_per_node)
        env |= {"WORLD_SIZE": str(nodes * self.procs_per_node), "LOCAL_WORLD_SIZE": str(self.procs_per_node)}
        if self.module is not None and (folder := _recipe_folder(self.module)):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), folder]))
        if self.init_from is not None:
            env["UPHILL_INIT_FROM"] = str(self.init_from)
        if self.framework and self.resume_args:
            env["UPHILL_HAS_RESUME_ARGS"] = "1"
        if self.init_roles:
            env["UPHILL_INIT_ROLES"] = ",".join(self.init_roles)
        if (groups := self._groups()) is not None:
            data = nodes * self.procs_per_node // (groups.model * groups.pipe)
            env[PARALLEL_VARIABLE] = to_variable(dataclasses.replace(groups, data=data))
        return env


def _as_path(script: Any) -> Any:
    return script if script is None or isinstance(script, DelayedBase) else Path(os.fspath(script))


def _unhashed(arguments: dict[str, Any]) -> dict[str, Any]:
    args = script_arguments.unhashed_parts(script_arguments.normalised(arguments["args"]))
    return {"env": script_arguments.normalised_variables(arguments["env"]), "Unhashed arguments": args}


def _recipe_folder(module: str) -> str | None:
    """Where a rank must look for a module that only IMPORT_PATHS makes importable."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    places = [] if spec is None else [*(spec.submodule_search_locations or ()), spec.origin or ""]
    return next((f for f in settings_files.folders_for(top) if f in map(os.path.dirname, places)), None)


def run_ranks_in(job: TrainingJob, folder: str) -> None:
    """Instead of in the job's work/."""
    job._cwd = folder


class _Traits(CheckpointTraits):
    job: TrainingJob

    def unhashed_names(self) -> Collection[str]:
        is_plain = type(self.job).__init__ is TrainingJob.__init__
        return _UNHASHED if is_plain else super().unhashed_names()

    def constructed_again(self, arguments: dict[str, Any]) -> None:
        if type(self.job).__init__ is TrainingJob.__init__:
            script_arguments.refuse_difference(self.job, _unhashed(self.job._sis_kwargs), _unhashed(arguments))

    def scripts(self) -> list[str]:
        is_outside = isinstance(self.job.script, Path) and self.job.script.creator is None
        return sorted({*super().scripts(), *([self.job.script.get_path()] if is_outside else [])})  # of any suffix

    def program(self) -> list[str]:
        start = [self.job.script] if self.job.module is None else ["-m", self.job.module]
        return [self._foreseen(word) for word in (*start, *script_arguments.flattened(self.job.args))]

    def variables(self) -> dict[str, str]:
        return {name: self._foreseen(value) for name, value in self.job.env.items()}

    def accumulation(self, nodes: int) -> list[int]:
        return [steps * self.job.nodes // nodes for steps in self.job._accumulations()]

    def _foreseen(self, value: Any) -> str:
        return script_arguments.foreseen(self.job._placeholders(self.job.nodes), value)


traits_of.register(TrainingJob, _Traits)
