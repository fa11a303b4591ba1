"""Measures saves and loads, for docs/internals/performance.md.

python benchmarks/checkpoints.py PYTHON [RANKS]: what checksums add. PYTHON has a release of Uphill without them.
python benchmarks/checkpoints.py background [RANKS]: for how long a plain and a background save block the step.
"""

import json
import logging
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
BLOCKING_TARGET = 1 / 3
WAYS = ("plain", "background")


def transformer(depth: int, words: int) -> dict:
    """Of GPT-2's width, with Adam's state."""
    import torch

    layers = [torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(depth)]
    model = torch.nn.Sequential(torch.nn.Embedding(words, 768), *layers)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def one_rank() -> None:
    """GPT-2's size: 124 million parameters, 1.5 GB."""
    import torch

    from sisyphus import training

    world = training.init()
    checkpoints = training.Checkpoints(transformer(12, 50257), keep=None)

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


def one_rank_in_turns() -> None:
    """22 million parameters, 265 MB. The slowest rank counts."""
    import torch

    from sisyphus import training

    logging.basicConfig(level=logging.WARNING)  # or each save's line would bury the figures
    world, roles = training.init(), transformer(3, 1024)
    ways = {way: training.Checkpoints(roles, folder=way, background=way == "background") for way in WAYS}
    for step in map(int, sys.stdin):
        figures = {}
        for way, checkpoints in ways.items():
            torch.distributed.barrier()
            began = time.perf_counter()
            path = checkpoints.save(step)
            blocked = torch.tensor(time.perf_counter() - began)
            checkpoints.wait()
            torch.distributed.all_reduce(blocked, torch.distributed.ReduceOp.MAX)
            figures[way] = blocked.item()
        figures["megabytes"] = sum(file.stat().st_size for file in Path(path).rglob("*.distcp")) / 1e6
        if world.rank == 0:
            print(json.dumps(figures), flush=True)


def forget(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(python: str, size: int, folder: str, part: str = "rank") -> list[subprocess.Popen[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    env = os.environ | meeting | {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(threads)}
    command = [os.path.abspath(python), os.path.abspath(__file__), part]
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


def compare_blocking(size: int = 1) -> bool:
    """Prints for how long a plain and a background save block the step, and says whether the target is met.

    The two take turns. The first round is shown apart, since it allocates the copy.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = start(sys.executable, size, folder, "rank-in-turns")
        first, *rounds = [measure(ranks, step) for step in range(ROUNDS + 1)]
        for rank in ranks:
            rank.communicate()
    plain, background = ([figures[way] for figures in rounds] for way in WAYS)
    ratio = statistics.median(background) / statistics.median(plain)
    print(
        f"a save of {first['megabytes']:.0f} MB by {size} rank(s) blocks for {described(plain)} plain, "
        f"{described(background)} in the background: {ratio:.0%}. "
        f"The first: {first['plain']:.2f} s and {first['background']:.2f} s"
    )
    return ratio <= BLOCKING_TARGET


def described(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        one_rank()
    elif sys.argv[1:] == ["rank-in-turns"]:
        one_rank_in_turns()
    elif not sys.argv[1:]:
        sys.exit(__doc__)
    else:
        rank_count = int(sys.argv[2]) if sys.argv[2:] else 1
        if not (compare_blocking(rank_count) if sys.argv[1] == "background" else compare(sys.argv[1], rank_count)):
            sys.exit("A target was missed.")
