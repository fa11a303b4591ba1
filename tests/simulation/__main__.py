"""`make simulate`. It needs a process of its own, whose system calls it replaces."""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
from collections import Counter

from simulation import world
from simulation.kernel import Violation
from simulation.mutations import MUTATIONS

_MOST_SHOWN = 20


def parse_seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="simulation", description="A single seed is replayed with its trace.")
    parser.add_argument("seeds", type=parse_seeds, help="FIRST-LAST, or one")
    parser.add_argument("--without", choices=MUTATIONS, help="take out a safeguard, and stop once that is caught")
    parser.add_argument("--reads", action="store_true", help="trace reads and drafts too")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def simulate(seed, trace=None, traces_reads=False):
    """Returns the seed, its violation if any, what was seen, and the CPU time that it took."""
    began, violation = time.process_time(), None
    one = world.World(seed, trace, traces_reads)
    try:
        one.run()
    except Violation as found:
        violation = found.args
    return seed, violation, one.kernel.seen, time.process_time() - began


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
    seeds, cpu_s, reached, violations = 0, 0.0, Counter(), {}
    for seed, violation, seen, took_s in results(options):
        seeds, cpu_s = seeds + 1, cpu_s + took_s
        reached.update((+seen).keys())
        if violation is not None:
            violations[seed] = violation
            if violation[0] == to_catch:
                break
    if options.json:
        print(json.dumps({"seeds": seeds, "reached": reached, "violations": violations}))
    else:
        report(seeds, cpu_s, reached, violations)
    return int(bool(violations))


def report(seeds, cpu_s, reached, violations):
    if seeds > 1:
        print("  seeds  in which this happened")
        print("\n".join(f"{count:7}  {event}" for event, count in sorted(reached.items())))
    for seed, (promise, how) in list(violations.items())[:_MOST_SHOWN]:
        print(f"Seed {seed} breaks '{promise}': {how}. Replay it with: make simulate SEEDS={seed}")
    print(f"{seeds} seeds, {len(violations)} with a violation, {1000 * cpu_s / seeds:.0f} ms of CPU each")


if __name__ == "__main__":
    sys.exit(main())
