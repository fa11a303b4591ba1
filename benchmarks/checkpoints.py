"""Measures what checksums add to a save and a load, for docs/internals/performance.md.

Usage: python benchmarks/checkpoints.py PYTHON [RANKS], where PYTHON has a release of Uphill without checksums.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 15
TARGET = 1.15


def one_rank() -> None:
    """A transformer of GPT-2's size, with Adam's state: 124 million parameters, 1.5 GB."""
    import torch

    from sisyphus import training

    world = training.init()
    layers = [torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    model = torch.nn.Sequential(torch.nn.Embedding(50257, 768), *layers)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    checkpoints = training.Checkpoints({"model": model, "optimizer": optimizer}, keep=None)

    def timed(name: str, action) -> dict[str, float]:
        torch.distributed.barrier()
        began, cpu_before = time.perf_counter(), time.process_time()
        action()
        cpu = torch.tensor(time.process_time() - cpu_before)
        torch.distributed.all_reduce(cpu)
        return {name: time.perf_counter() - began, f"{name}, processor time": cpu.item()}

    for step in map(int, sys.stdin):
        seconds = timed("save", lambda step=step: checkpoints.save(step))
        forget(Path("checkpoints"))
        seconds |= timed("load from disk", checkpoints.load)
        seconds |= timed("load from the page cache", checkpoints.load)
        if world.rank == 0:
            print(json.dumps(seconds), flush=True)


def forget(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(python: str, size: int, folder: str) -> list[subprocess.Popen[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    env = os.environ | meeting | {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(threads)}
    command = [os.path.abspath(python), os.path.abspath(__file__), "rank"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return [subprocess.Popen(command, cwd=folder, env=env | {"RANK": str(rank)}, **pipes) for rank in range(size)]


def measure(ranks: list[subprocess.Popen[str]], step: int) -> dict[str, float]:
    for rank in ranks:
        print(step, file=rank.stdin)
    return json.loads(ranks[0].stdout.readline())


def compare(python_without: str, size: int) -> bool:
    """The two take turns, so that a busy machine slows both. The first round only warms up."""
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        without, with_checksums = start(python_without, size, old), start(sys.executable, size, new)
        rounds = [(measure(without, step), measure(with_checksums, step)) for step in range(ROUNDS + 1)][1:]
        for rank in without + with_checksums:
            rank.communicate()
    ratios = {}
    for name in rounds[0][0]:
        before, after = ([pair[side][name] for pair in rounds] for side in (0, 1))
        ratios[name] = statistics.median(after) / statistics.median(before)
        print(f"{name}: {described(before)} without, {described(after)} with checksums: {ratios[name] - 1:+.0%}")
    return all(ratio <= TARGET for name, ratio in ratios.items() if "processor" not in name)


def described(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        one_rank()
    elif not sys.argv[1:]:
        sys.exit(__doc__)
    elif not compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1):
        sys.exit("A target was missed.")
