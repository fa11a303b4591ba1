"""`make simulate`. It needs a process of its own, whose system calls it replaces."""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from typing import NamedTuple

from simulation import world
from simulation.kernel import Violation
from simulation.mutations import MUTATIONS

_MOST_SHOWN = 20


class Result(NamedTuple):
    seed: int
    violation: tuple[str, str] | None
    seen: set[str]
    ended_at: float  # the least difference between two runs changes it
    cpu_s: float


def parse_seeds(text):
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if match is None or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} names no seed. Give one, such as 17, or a range, such as 1-500")
    return seeds


def parse_arguments():
    parser = argparse.ArgumentParser(prog="simulation", description="A single seed is replayed with its trace.")
    parser.add_argument("seeds", type=parse_seeds, help="FIRST-LAST, or one")
    parser.add_argument("--without", choices=MUTATIONS, help="take out a safeguard, and stop once that is caught")
    parser.add_argument("--reads", action="store_true", help="trace reads and drafts too")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def simulate(seed, trace=None, traces_reads=False):
    began, violation = time.process_time(), None
    one = world.World(seed, trace, traces_reads)
    try:
        one.run()
    except Violation as found:
        violation = found.args
    return Result(seed, violation, set(+one.kernel.seen), one.kernel.now, time.process_time() - began)


def results(options):
    if len(options.seeds) == 1:
        yield simulate(options.seeds[0], None if options.json else print, options.reads)
    elif options.processes == 1:
        yield from map(simulate, options.seeds)
    else:
        with multiprocessing.get_context("fork").Pool(options.processes) as pool:
            yield from pool.imap(simulate, options.seeds, chunksize=20)


def main():
    options = parse_arguments()
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order within sets is part of a replay
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    world.install()
    mutate, to_catch = MUTATIONS.get(options.without, (lambda: None, None))
    mutate()
    gc.freeze()
    done = []
    for result in results(options):
        done.append(result)
        if result.violation is not None and result.violation[0] == to_catch:
            break
    reached = Counter(event for result in done for event in result.seen)
    violations = {result.seed: result.violation for result in done if result.violation is not None}
    if options.json:
        ends = {result.seed: result.ended_at for result in done}
        print(json.dumps({"ends": ends, "reached": reached, "violations": violations}))
    else:
        report(done, reached, violations)
    return int(bool(violations))


def report(done, reached, violations):
    if len(done) > 1:
        print("  seeds  in which this happened")
        print("\n".join(f"{count:7}  {event}" for event, count in sorted(reached.items())))
    for seed, (promise, how) in list(violations.items())[:_MOST_SHOWN]:
        print(f"Seed {seed} breaks '{promise}': {how}. Replay it with: make simulate SEEDS={seed}")
    cpu_ms = 1000 * sum(result.cpu_s for result in done) / len(done)
    print(f"{len(done)} seeds, {len(violations)} with a violation, {cpu_ms:.0f} ms of CPU each")


if __name__ == "__main__":
    sys.exit(main())
