"""Refuses a TrainingJob's bad arguments at the line that gives them."""

import os
from collections.abc import Mapping
from typing import Any

from sisyphus._errors import BadValue
from sisyphus._limits import MOST_IN_A_COUNT
from sisyphus._parallel import Parallel
from sisyphus.delayed_ops import DelayedBase
from sisyphus.jobs._arguments import check_variables, plain_number

LAUNCHERS = ("direct", "torchrun", "srun", "mpirun")

_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
)


def check(given: Mapping[str, Any]) -> None:
    _check_program(given["script"], given["module"])
    for name in ("nodes", "procs_per_node"):
        if type(plain_number(given[name])) is not int or not 1 <= given[name] <= MOST_IN_A_COUNT:
            raise BadValue(
                f"TrainingJob got {name}={given[name]!r}. Give a whole number from 1 up to {MOST_IN_A_COUNT}."
            )
    nodes, rqmt, launcher = given["nodes"], given["rqmt"] or {}, given["launcher"]
    if rqmt.get("nodes", nodes) != nodes:
        raise BadValue(f'TrainingJob got rqmt["nodes"]={rqmt["nodes"]!r} but nodes={nodes}. Set only nodes=.')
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
    for argument in ("env", "hashed_env"):
        check_variables(argument, given[argument], "TrainingJob", _RANK_VARIABLES)
    if twice := sorted({*(given["env"] or {})} & {*(given["hashed_env"] or {})}):
        raise BadValue(f"TrainingJob got {twice[0]} in both env and hashed_env. Keep one.")


def _check_program(script: Any, module: Any) -> None:
    if (script is None) == (module is None):
        raise BadValue('TrainingJob needs either a script or a module, as in module="pkg.train", and not both.')
    if not isinstance(script, DelayedBase | str | os.PathLike | None):
        raise BadValue(
            f"TrainingJob got a {type(script).__name__} as its script. Give a path, as in tk.hashed_file(...)."
        )
    if not isinstance(module, str | None):
        raise BadValue(f'TrainingJob got {module!r} as its module. Give its name as a string, as in "pkg.train".')
