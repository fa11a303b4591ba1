"""A PyTorch training on any number of nodes."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sisyphus import _recipe_finder, _task_context, runtime
from sisyphus import global_settings as gs
from sisyphus._errors import BadValue, UserError, user_line
from sisyphus.delayed_ops import DelayedBase
from sisyphus.hash import sis_hash_helper
from sisyphus.job_path import Path
from sisyphus.jobs import _arguments
from sisyphus.jobs._arguments import Placeholder, Unhashed
from sisyphus.jobs._checkpointed import CheckpointedJob
from sisyphus.store import _files
from sisyphus.task import Task

_LAUNCHERS = ("direct",)
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
)
_CHECKPOINT = re.compile(r"step-(\d+)")


class TrainingJob(CheckpointedJob):
    """Runs a script, or a module, once per rank with torchrun's variables set. docs/training.md has the details.

    The id depends on the script, `args` and the number of ranks, and on nothing else.
    """

    __module__ = "sisyphus.jobs"  # part of the id, wherever this file is

    OUT_DIR = Placeholder("OUT_DIR")
    NODES = Placeholder("NODES")
    PROCS_PER_NODE = Placeholder("PROCS_PER_NODE")
    LAST_CHECKPOINT = Placeholder("LAST_CHECKPOINT")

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
    ) -> None:
        _check(script, module, nodes, procs_per_node, rqmt, launcher)
        _check_env(env)
        self.script = _as_path(script)
        self.module = module
        self.args = _arguments.normalised(args)
        self.nodes = nodes
        self.procs_per_node = procs_per_node
        self.rqmt = {"cpu": procs_per_node, **(rqmt or {})}
        self.launcher = launcher
        self.python = python
        self.env = dict(env or {})

        self.out_dir = self.output_path("out", directory=True)
        self.checkpoint_dir = self.output_path("checkpoints", directory=True)

    @classmethod
    def hash(cls, parsed_args: dict[str, Any]) -> str:
        if cls.__init__ is not TrainingJob.__init__:
            return super().hash(parsed_args)  # a subclass with parameters of its own is hashed by those
        script, module, nodes, procs = (parsed_args[name] for name in ("script", "module", "nodes", "procs_per_node"))
        _check(script, module, nodes, procs, parsed_args["rqmt"], parsed_args["launcher"])
        _check_env(parsed_args["env"])
        args = [arg for arg in _arguments.normalised(parsed_args["args"]) if not isinstance(arg, Unhashed)]
        program = {"script": _as_path(script)} if module is None else {"module": module}
        return super().hash({**program, "args": args, "world_size": nodes * procs})

    def _sis_unhashed_names(self) -> Collection[str]:
        is_plain = type(self).__init__ is TrainingJob.__init__
        return ("rqmt", "launcher", "python", "env") if is_plain else super()._sis_unhashed_names()

    def _sis_constructed_again(self, arguments: dict[str, Any]) -> None:
        if type(self).__init__ is not TrainingJob.__init__:
            return
        first, second = _unhashed(self._sis_kwargs), _unhashed(arguments)
        for name in first:
            if sis_hash_helper(first[name]) != sis_hash_helper(second[name]):
                raise UserError(
                    f"{user_line()} and {self._sis_origin} construct the same job {self._sis_id()} with different "
                    f"{name}: {_arguments.shown(second[name])} and {_arguments.shown(first[name])}. "
                    "That is not hashed, so only one would run. "
                    "If it changes the result, pass it as a plain argument in args; otherwise make both the same."
                )

    def tasks(self) -> Iterator[Task]:
        yield Task("run", resume="run", rqmt={**self.rqmt, "nodes": self.nodes})

    def run(self) -> None:
        from sisyphus.worker._processes import ProcessSpec, run_processes

        with _arguments.placeholders(
            OUT_DIR=self.out_dir.get_path(),
            NODES=self.nodes,
            PROCS_PER_NODE=self.procs_per_node,
            LAST_CHECKPOINT=self._last_checkpoint(),
        ):
            program = [str(self.script)] if self.module is None else ["-m", self.module]
            argv = [self._interpreter(), "-u", *program, *map(str, _arguments.flattened(self.args))]
            env = self._node_environment()
        first = runtime.node_rank() * self.procs_per_node
        run_processes(
            [
                ProcessSpec(f"rank {rank}", argv, env | {"RANK": str(rank), "LOCAL_RANK": str(local)}, os.getcwd())
                for local, rank in enumerate(range(first, first + self.procs_per_node))
            ],
            (lambda: self._keep_checkpoints(final=False)) if runtime.node_rank() == 0 else None,
        )
        if runtime.node_rank() == 0:
            self._keep_checkpoints(final=True)

    def _interpreter(self) -> str:
        """A relative path starts from the setup's folder, like the script's. A bare name is looked up in PATH."""
        name = sys.executable if self.python is None else str(self.python)
        return os.path.join(gs.BASE_DIR, name) if os.sep in name else name

    def _node_environment(self) -> dict[str, str]:
        meeting = runtime.rendezvous()
        context = _task_context.current()
        assert context is not None  # or rendezvous() would have raised
        own = {key: str(value) for key, value in self.env.items()}
        chosen = {key: os.environ[key] for key in context.chosen_variables if key in os.environ} | own
        threads = chosen.get("OMP_NUM_THREADS", str(max(1, int(float(context.cpus) // self.procs_per_node))))
        env = {**os.environ, **meeting.env, **own, "OMP_NUM_THREADS": threads}
        env["MKL_NUM_THREADS"] = chosen.get("MKL_NUM_THREADS", threads)  # torch lets this one outrank the other
        if self.module is not None and (folder := _recipe_folder(self.module)):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), folder]))
        run_id = self._sis_folder().run_id()
        return env | {
            "WORLD_SIZE": str(self.nodes * self.procs_per_node),
            "LOCAL_WORLD_SIZE": str(self.procs_per_node),
            "TORCHELASTIC_RUN_ID": run_id,
            "UPHILL_RUN_ID": run_id,
            "UPHILL_RESTART_COUNT": str(context.restart_count),
            "UPHILL_RESUME": str(int(context.restart_count > 0)),
            "UPHILL_SAVE_RECOVER_STATE": "1",
            "UPHILL_CHECKPOINT_DIR": self.checkpoint_dir.get_path(),
        }

    def _last_checkpoint(self) -> str:
        folder = self.checkpoint_dir.get_path()
        steps = {int(match[1]): match[0] for match in map(_CHECKPOINT.fullmatch, _files.listing(folder)) if match}
        return f"{folder}/{steps[max(steps)]}" if steps else ""


def _check(script: Any, module: Any, nodes: Any, procs_per_node: Any, rqmt: Any, launcher: Any) -> None:
    if (script is None) == (module is None):
        raise BadValue('TrainingJob needs either a script or a module, as in module="pkg.train", and not both.')
    if not isinstance(script, DelayedBase | str | os.PathLike | None):
        raise BadValue(
            f"TrainingJob got a {type(script).__name__} as its script. Give a path, as in tk.hashed_file(...)."
        )
    if not isinstance(module, str | None):
        raise BadValue(f'TrainingJob got {module!r} as its module. Give its name as a string, as in "pkg.train".')
    for name, count in (("nodes", nodes), ("procs_per_node", procs_per_node)):
        if type(count) is not int or count < 1:
            raise BadValue(f"TrainingJob got {name}={count!r}. Give a whole number from 1 up.")
    if (rqmt or {}).get("nodes", nodes) != nodes:
        raise BadValue(f'TrainingJob got rqmt["nodes"]={rqmt["nodes"]!r} but nodes={nodes}. Set only nodes=.')
    if launcher not in _LAUNCHERS:
        raise BadValue(f"TrainingJob has no launcher {launcher!r}. Choose from: {', '.join(_LAUNCHERS)}.")


def _check_env(env: Any) -> None:
    if not isinstance(env, Mapping | None):
        raise BadValue(f'env must be a dict, as in {{"NCCL_DEBUG": "INFO"}}, not a {type(env).__name__}.')
    for name in env or {}:
        if not isinstance(name, str) or not name or "=" in name:
            raise BadValue(f"TrainingJob's env: {name!r} is not the name of a variable. Write {{name: value}}.")
        if name in _RANK_VARIABLES:
            raise BadValue(f"TrainingJob sets {name} itself, from nodes and procs_per_node. Remove it from env.")


def _as_path(script: Any) -> Any:
    return script if script is None or isinstance(script, DelayedBase) else Path(os.fspath(script))


def _unhashed(arguments: dict[str, Any]) -> dict[str, Any]:
    env = {
        key: value if isinstance(value, DelayedBase) else str(value) for key, value in (arguments["env"] or {}).items()
    }
    return {"env": env, "Unhashed arguments": _arguments.unhashed_parts(_arguments.normalised(arguments["args"]))}


def _recipe_folder(module: str) -> str | None:
    """Where a rank must look for a module that only IMPORT_PATHS makes importable."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    places = [] if spec is None else [*(spec.submodule_search_locations or ()), spec.origin or ""]
    return next((f for f in _recipe_finder.folders_for(top) if f in map(os.path.dirname, places)), None)
