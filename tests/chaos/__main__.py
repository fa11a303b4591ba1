"""Two users compute a graph and a training while their processes are killed at random. Then the evidence is checked."""

import argparse
import contextlib
import ctypes
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos.checker import Violation, check, count_runs, kills_by_kind
from chaos.faults import CLUSTER, NODES, LocalFaults, SlurmFaults, cluster
from chaos.plan import TRAINING, draw_plan, expected_results
from chaos.pool_faults import PoolFaults
from chaos.site import Site
from chaos.team import Team

_PR_SET_CHILD_SUBREAPER = 36
_MEAN_PAUSE_S = {"local": 0.3, "slurm": 2, "pool": 1}
_PROMPT_EXIT_S = 10
_STANDSTILL_S = 180


def unbroken_training(folder):
    plan = draw_plan(seed=0, n_jobs=0)
    site = Site(folder / "setup", folder, plan, ENGINE="local", SPARE_NODES=0, STEP_SECONDS=0)
    try:
        manager = site.start_manager()
        if manager.process.wait() != 0:
            sys.exit(f"The training fails even without faults. See {manager.log}.")
    finally:
        site.end_processes()
    return site.results()[TRAINING]


@contextlib.contextmanager
def site_on(engine, folder, plan):
    with contextlib.ExitStack() as stack:
        setup, on_head = folder / "setup", ()
        if engine != "local":
            os.environ.update(TESTBED_DIR=str(folder / "testbed"), TESTBED_TIMEOUT="180")
            cluster("install", "sharedfs", "slurm")
            stack.callback(cluster, "down")
            cluster("up", "-n", NODES, "sharedfs", "slurm")
            setup, on_head = folder / "testbed/shared/setup", (CLUSTER, "exec", "head")
        site = Site(setup, folder, plan, on_head, ENGINE=engine, SPARE_NODES=1, STEP_SECONDS=0.1)
        stack.callback(site.end_processes)
        yield site


def ended_managers(site, violations):
    """Whether one has ended by itself. Every job can succeed, so it must say so."""
    has_concluded = False
    for manager in list(site.managers):
        status = manager.process.poll()
        if status is None:
            if manager.signalled_at is not None and time.monotonic() > manager.signalled_at + _PROMPT_EXIT_S:
                violations.append(Violation("manager ignored a signal", str(manager.log)))
                manager.signal(signal.SIGKILL)
            continue
        site.managers.remove(manager)
        if "Traceback" in manager.log.read_text(errors="replace"):
            violations.append(Violation("manager showed a traceback", str(manager.log)))
        if manager.signalled_at is None:
            has_concluded = True
            if status != 0:
                violations.append(Violation("manager gave up", f"exit status {status}, see {manager.log}"))
    return has_concluded


def storm(site, faults, team, dice, kills, mean_pause_s, violations):
    """Keeps up to two managers going, until enough has been killed or the work is done."""
    deadline = time.monotonic() + 10 * kills * mean_pause_s + _STANDSTILL_S
    while faults.count < kills and time.monotonic() < deadline and not ended_managers(site, violations):
        if len(site.managers) < 2 and dice.random() < 0.5:  # or none would ever be missing for long
            site.start_manager()
        time.sleep(dice.expovariate(1 / mean_pause_s))
        faults.strike()
        team.act(violations)
        faults.repair()
        site.reap()


def calm(site, faults, violations):
    """Lets the managers finish. Returns early if no task has given a sign of life for long."""
    if all(manager.signalled_at is not None for manager in site.managers):
        site.start_manager()
    n_events, changed_at = 0, time.monotonic()
    while site.managers:
        faults.repair()
        time.sleep(1)
        ended_managers(site, violations)
        site.reap()
        if (count := len(site.events())) != n_events:
            n_events, changed_at = count, time.monotonic()
        elif time.monotonic() > changed_at + _STANDSTILL_S:
            violations.append(Violation("not finished", f"nothing has happened for {_STANDSTILL_S} s without faults"))
            return


def run(engine, seed, options, folder, weights):
    plan, dice, violations, began = draw_plan(seed, options.jobs), random.Random(seed), [], time.monotonic()
    with site_on(engine, folder, plan) as site:
        faults = {"local": LocalFaults, "slurm": SlurmFaults, "pool": PoolFaults}[engine](site, dice)
        team = Team(site, dice)
        storm(site, faults, team, dice, options.kills, _MEAN_PAUSE_S[engine], violations)
        faults.repair(everything=True)
        calm(site, faults, violations)
        team.collect(violations, wait=True)
        events = site.events()
        violations += check(plan, events, site.results(), expected_results(plan) | {TRAINING: weights})

    kills = kills_by_kind(events)
    n_tasks = sum(ids for job in plan.values() for _, ids, _ in job["tasks"])
    trainings = count_runs(event for event in events if event.get("task", "").startswith(TRAINING))
    print(f"{engine}, seed {seed}: {len(plan)} jobs, {n_tasks} tasks, {time.monotonic() - began:.0f} s")
    print(f"  {count_runs(events)} runs, {trainings} of them of the training")
    print(f"  {kills.total()} kills: {'; '.join(f'{count} {kind}' for kind, count in kills.most_common())}")
    print(f"  two users: {'; '.join(f'{count} {kind}' for kind, count in sorted(team.counts.items()))}")
    print(f"  {len(violations)} violations", *(f"  {kind}: {detail}" for kind, detail in violations), sep="\n")
    return not violations


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--engine", choices=list(_MEAN_PAUSE_S), help="default: all; the last two need the test bed")
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="one run for each")
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--kills", type=int, default=150, help="the most in one run")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("It acts as two ordinary users, and so needs root.")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # if a shell has it ignored, managers would inherit that
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that whatever we start stays a descendant

    root = Path(tempfile.mkdtemp(prefix="uphill-chaos.")).resolve()
    root.chmod(0o755)
    print(f"Working in {root}, which is kept if anything fails.")
    weights = unbroken_training(root / "unbroken")
    engines = [options.engine] if options.engine else list(_MEAN_PAUSE_S)
    passed = [run(one, seed, options, root / f"{one}-{seed}", weights) for one in engines for seed in options.seed]
    if not all(passed):
        sys.exit(1)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
