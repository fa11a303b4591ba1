"""Judges the evidence of a chaos run. It reads none of Uphill's records.

All processes append to one file, so its order is the order of events. The lines are:

- start, beat, end: from each node of a run of a task id. A start names the run's hosts, and any marker of success.
- finished: a manager has called a job finished.
- kill: a fault, with the tasks or the host that it struck.
- struck: further tasks that the last such fault may have cost a run.
- input lost: a running job of a side experiment has found its input gone or changed.
"""

from collections import Counter, defaultdict
from typing import NamedTuple


class Violation(NamedTuple):
    kind: str
    detail: str


def kills_by_kind(events):
    return Counter(event["kind"] for event in events if event["event"] == "kill")


def count_runs(events):
    return len({(event["task"], event["run"]) for event in events if event["event"] == "start"})


def check(plan, events, results, expected):
    """`results` and `expected` are by job name. A result that is missing means that the job never finished."""
    # The manager that marked a job may have been killed before it could say so.
    events = [*events, *({"event": "finished", "job": name} for name in results)]
    found = [*_overlaps(events), *_needless_runs(events), *_premature(plan, events)]
    found += [Violation("input lost", event["job"]) for event in events if event["event"] == "input lost"]
    if missing := [name for name in plan if name not in results]:
        found.append(Violation("not finished", f"{len(missing)} jobs have no result, such as {missing[0]}"))
    for name, result in results.items():
        if result != expected[name]:
            found.append(Violation("wrong result", f"{name} gave {result!r}, and an unbroken run {expected[name]!r}"))
    return list(dict.fromkeys(found))


def _overlaps(events):
    runs, started = defaultdict(list), set()
    for event in events:
        if event["event"] not in ("start", "beat", "end"):
            continue
        task, run = event["task"], event["run"]
        if run not in runs[task]:
            runs[task].append(run)
        if run != runs[task][-1]:
            yield Violation("overlap", f"run {run} of {task} went on after run {runs[task][-1]} had started")
        if event["event"] == "start":
            if (task, run, event["node"]) in started:
                yield Violation("overlap", f"node {event['node']} of {task} was started twice in run {run}")
            started.add((task, run, event["node"]))


def _needless_runs(events):
    """A kill between a task's last line and its verdict costs a run too, so an `end` alone is no success."""
    runs, hosts, strikes, finished = defaultdict(set), {}, Counter(), set()
    for event in events:
        if event["event"] in ("kill", "struck"):
            strikes.update(event.get("tasks", ()))
            strikes.update(task for task, names in hosts.items() if event.get("host") in names)
        elif event["event"] == "finished":
            finished.add(event["job"])
        elif event["event"] == "start":
            task = event["task"]
            runs[task].add(event["run"])
            hosts[task] = event["hosts"]
            if event["markers"] or task.partition(".")[0] in finished:
                yield Violation("run after success", f"{task} had succeeded when run {event['run']} started")
            elif len(runs[task]) > strikes[task] + 1:
                yield Violation("run without cause", f"{task} was started again, although no fault had struck it")


def _premature(plan, events):
    latest, ended = {}, Counter()

    def unfinished(job, before=None):
        for name, ids, nodes in plan[job]["tasks"]:
            if name == before:
                return
            tasks = (f"{job}.{name}.{task_id}" for task_id in range(1, ids + 1))
            yield from (task for task in tasks if ended[task, latest.get(task)] < nodes)

    for event in events:
        if event["event"] == "end":
            ended[event["task"], event["run"]] += 1
        elif event["event"] == "finished" and event["job"] in plan:
            for task in unfinished(event["job"]):
                yield Violation("finished without its tasks", f"{event['job']} was called finished before {task} ended")
        elif event["event"] == "start":
            latest[event["task"]] = event["run"]
            job, name, _ = event["task"].split(".")
            awaited = [task for other in plan[job]["inputs"] for task in unfinished(other)]
            for task in [*awaited, *unfinished(job, before=name)]:
                yield Violation("started too early", f"{event['task']} started before {task} had ended")
