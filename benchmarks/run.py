"""Measures the figures in docs/internals/performance.md and prints them as one table.

Exits with 1 if a target is missed. `run.py slurm FOLDER` measures on Slurm instead, in a folder that the nodes share.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

import contenders
import loading
import running
from bench import Bench
from measuring import REPEATS, SIS, NoFigure
from slurm import slurm
from table import Table

WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(loading.imports, loading.build, loading.start, loading.slow, loading.real, loading.status),
        *(running.hop, running.fan_out, running.array, running.idle, running.torchrun),
        *(loading.large, loading.million),
    )
}


def _existing(name: str) -> Path:
    if not os.path.exists(name):
        raise argparse.ArgumentTypeError(f"{name} does not exist")
    return Path(os.path.abspath(name))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--sis", type=_existing, default=SIS, help="Uphill's command; default: beside this Python")
    parser.add_argument("--original", type=_existing, metavar="SIS", help="the original's command")
    parser.add_argument("--peers", type=_existing, metavar="VENV", help="an environment with Luigi, Snakemake and doit")
    parser.add_argument(
        "--real",
        type=_existing,
        metavar="FOLDER",
        help="holds recipe/i6_core, recipe/i6_experiments and, in packages/, numpy, h5py, librosa and soundfile",
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes, for a quick trial")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="the most runs behind a median")
    parser.add_argument("--cpu", action="store_true", help="time loading by CPU, which suits a busy machine")
    options = parser.parse_intermixed_args()
    if options.workloads[:1] == ["slurm"]:
        if len(options.workloads) != 2 or not os.path.isdir(options.workloads[1]):
            parser.error("slurm takes one folder, which the nodes share")
    elif unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}. Choose from {', '.join(WORKLOADS)}")
    if options.scale <= 0 or options.repeats < 1:
        parser.error("--scale and --repeats must be above 0")
    return options


def main() -> int:
    options = _options()
    field = [contenders.uphill(options.sis)]
    field += [contenders.original(options.original)] if options.original else []
    field += contenders.peers(options.peers) if options.peers else []
    bench = Bench(field, options.scale, options.cpu, options.repeats, options.real)
    if options.workloads[:1] == ["slurm"]:
        field, rows = field[:1], slurm(bench, options.workloads[1])
    else:
        rows = itertools.chain.from_iterable(WORKLOADS[name](bench) for name in options.workloads or WORKLOADS)
    clock = "CPU time" if options.cpu else "the wall clock"
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, by {clock}.")
    print("In brackets: how many times better Uphill is.\n")
    table = Table([one.name for one in field])
    try:
        for row in rows:
            table.add(row)
    except NoFigure as reason:
        sys.exit(f"The workload gave no figure: {reason}.")
    return 0 if table.passed else 1


if __name__ == "__main__":
    sys.exit(main())
