"""Measures how long the page takes for a long training's curves, for docs/internals/performance.md.

python benchmarks/curves.py [LINES]. Exits with 1 if a target is missed.
"""

import html
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from measuring import SIS

FIRST_TARGET_S, LATER_TARGET_S = 2, 0.3
CONFIG = """
from sisyphus import tk
from sisyphus.jobs import TrainingJob

def py():
    tk.register_output("out", TrainingJob("train.py").out_dir)
"""


def log(file: Path, steps: range) -> None:
    with file.open("a") as lines:
        for step in steps:
            values = {"loss": random.random(), "grad_norm": random.random(), "lr": 1 / (step + 1)}
            print(json.dumps({"format": 1, "step": step, "time": round(time.time(), 3), "values": values}), file=lines)


def load(origin: str, token: str, server: psutil.Process) -> tuple[float, float]:
    """The page and then its curves, as a browser asks for them: the seconds that pass, and the server's CPU time."""
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    began, used = time.monotonic(), sum(server.cpu_times()[:2])
    described = re.search('data-charts="([^"]*)"', get(f"{origin}/compare?{token}").read().decode())
    if described is None:
        sys.exit("The page has no charts. Install the extra `web`.")
    (run,) = json.loads(html.unescape(described[1]))["runs"]
    assert len(json.load(get(origin + run["source"]))) == 3
    return time.monotonic() - began, sum(server.cpu_times()[:2]) - used


def main(count: int = 300_000) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.py").write_text(CONFIG)
        (Path(folder) / "train.py").touch()
        subprocess.run([SIS, "manager", "-r", "config.py"], cwd=folder, check=True, capture_output=True)
        file = next(Path(folder).glob("work/sisyphus/jobs/*/output")) / "metrics.jsonl"
        log(file, range(count))
        command = [SIS, "web", "--port", "0", "config.py"]
        with psutil.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(found for line in server.stderr if (found := re.search(r"(http\S+)/\?(\S+)", line)))
                first, later = load(*address.groups(), server), []
                for start in range(count, count + 900, 100):
                    log(file, range(start, start + 100))
                    later.append(load(*address.groups(), server))
            finally:
                server.terminate()
    then = [statistics.median(figures) for figures in zip(*later, strict=True)]
    print(f"{count:,} lines of 3 metrics, at first: {first[0]:.2f} s (CPU {first[1]:.2f} s), target {FIRST_TARGET_S} s")
    print(f"after 100 more lines: {then[0]:.2f} s (CPU {then[1]:.2f} s), target {LATER_TARGET_S} s")
    return int(first[0] > FIRST_TARGET_S or then[0] > LATER_TARGET_S)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
