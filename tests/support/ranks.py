"""Runs a function of rank_scenarios.py as several ranks. They fork from one server, so torch is imported only once."""

import multiprocessing
import os
import pickle
import sys
from typing import NamedTuple

from sisyphus.rendezvous.addresses import reserve_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "sisyphus.training.checkpoints"])


class Rank(NamedTuple):
    status: int
    result: object
    log: str


def run(folder, size, scenario, *, env=None, status=0, **arguments):
    """`env` replaces torchrun's variables if it is a function of the rank. `status` None accepts any."""
    folder.mkdir(parents=True, exist_ok=True)
    stems = [str(folder / f"rank{rank}") for rank in range(size)]
    with reserve_port() as holder:
        common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": holder.getsockname()[1]}
        envs = [env(rank) if callable(env) else common | {"RANK": rank} | (env or {}) for rank in range(size)]
        processes = [
            _CONTEXT.Process(target=_rank, args=(stem, one, scenario, arguments))
            for stem, one in zip(stems, envs, strict=True)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
    ranks = [Rank(process.exitcode, *_left_by(stem)) for process, stem in zip(processes, stems, strict=True)]
    assert status is None or {rank.status for rank in ranks} == {status}, "\n".join(rank.log for rank in ranks)
    return ranks


def _rank(stem, env, scenario, arguments):
    with open(f"{stem}.log", "w") as log, open(f"{stem}.result", "wb") as result:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        os.chdir(os.path.dirname(stem))
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} | {name: str(value) for name, value in env.items()})
        multiprocessing.set_start_method("fork", force=True)  # for a DataLoader, as in a script
        from support import rank_scenarios

        pickle.dump(getattr(rank_scenarios, scenario)(**arguments), result)


def _left_by(stem):
    with open(f"{stem}.result", "rb") as result, open(f"{stem}.log") as log:
        data = result.read()
        return pickle.loads(data) if data else None, log.read()
