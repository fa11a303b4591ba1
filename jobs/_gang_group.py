"""Equal workers of a gang: what they run, and what each needs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from sisyphus import _units
from sisyphus._errors import BadValue
from sisyphus._limits import MOST_IN_A_COUNT
from sisyphus.delayed_ops import DelayedBase
from sisyphus.jobs import _arguments
from sisyphus.jobs._arguments import Unhashed
from sisyphus.rendezvous._hostlist import expand_hosts

_SET_BY_THE_GANG = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("UPHILL_GROUP", "UPHILL_GROUP_INDEX", "UPHILL_GROUP_SIZE", "CUDA_VISIBLE_DEVICES"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerGroup:
    """`count` processes that run `command`. `cpu`, `gpu` and `mem` are for each. See docs/worker-groups.md."""

    __module__ = "sisyphus.jobs"

    command: Sequence[Any]
    count: int = 1
    cpu: float = 1
    gpu: int = 0
    mem: float | str = 1
    env: Mapping[str, Any] | None = None
    image: Any = None
    nodelist: Sequence[str] | str | None = None
    exclude: Sequence[str] | str | None = None
    _: dataclasses.KW_ONLY
    hashed_env: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            for name, value in self._in_one_form().items():
                object.__setattr__(self, name, value)
        except BadValue as error:
            raise BadValue(f"WorkerGroup: {error}") from None

    def _in_one_form(self) -> dict[str, Any]:
        command = _arguments.normalised(self.command, "command")
        if not _arguments.flattened(command):
            raise BadValue('its command is empty. Write it as in [GangJob.PYTHON, script, "--lr", 0.1].')
        count = _arguments.plain_number(self.count)
        if type(count) is not int or not 1 <= count <= MOST_IN_A_COUNT:
            raise BadValue(f"count={self.count!r} is not a number of workers. Give from 1 up to {MOST_IN_A_COUNT}.")
        if not isinstance(self.image, str | os.PathLike | None):
            raise BadValue(f"image={self.image!r} is not an image. Give a path, or docker://NAME.")
        env, hashed_env = _variables("env", self.env), _variables("hashed_env", self.hashed_env)
        if twice := sorted(env.keys() & hashed_env.keys()):
            raise BadValue(f"{twice[0]} is in both env and hashed_env. Keep one.")
        amounts = {"cpu": self.cpu, "gpu": self.gpu, "mem": _units.gigabytes(self.mem)}
        return {
            "command": command,
            "count": count,
            "cpu": _units.amount(amounts, "cpu"),
            "gpu": int(_units.amount(amounts, "gpu")),
            "mem": _units.amount(amounts, "mem"),
            "env": env,
            "hashed_env": hashed_env,
            "nodelist": host_names(self.nodelist, "nodelist"),
            "exclude": host_names(self.exclude, "exclude"),
        }

    def _hashed(self) -> dict[str, Any]:
        command = [word for word in self.command if not isinstance(word, Unhashed)]
        return {"command": command, "count": self.count} | ({"hashed_env": self.hashed_env} if self.hashed_env else {})

    def _unhashed(self) -> dict[str, Any]:
        """What may change the result all the same."""
        return {"env": self.env, "Unhashed arguments": _arguments.unhashed_parts(self.command)}


def host_names(value: Any, argument: str) -> list[str]:
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple) or not all(isinstance(one, str) for one in patterns):
        raise BadValue(f'{argument}={value!r} names no hosts. Give a list of names, or a string as in "n[1-3],gpu1".')
    words = (word.strip(",") for pattern in patterns for word in pattern.split())
    return list(dict.fromkeys(host for word in words for host in expand_hosts(word)))


def _variables(argument: str, env: Any) -> dict[str, Any]:
    _arguments.check_variables(argument, env, "GangJob", _SET_BY_THE_GANG)
    return {name: value if isinstance(value, DelayedBase) else str(value) for name, value in (env or {}).items()}
