"""The graph that a chaos run computes, drawn from a seed."""

import hashlib
import random

TRAINING = "training"
_REACH = 40  # a job reads from so many before it, which makes the graph both wide and deep


def draw_plan(seed, n_jobs):
    """By job name: its inputs, and its tasks in order, each as [name, ids, nodes]."""
    dice, plan = random.Random(seed), {TRAINING: {"inputs": [], "tasks": [["run", 1, 2]]}}
    shapes = {
        "plain": (70, [["run", 1, 1]]),
        "detached": (10, [["run", 1, 1]]),  # works in a process that has left its parent's session
        "array": (6, [["run", 3, 1]]),
        "steps": (9, [["prepare", 1, 1], ["run", 1, 1]]),
        "gang": (5, [["run", 1, 2]]),
    }
    names = []
    for number in range(n_jobs):
        (shape,) = dice.choices(list(shapes), [weight for weight, _ in shapes.values()])
        inputs = dice.sample(names[-_REACH:], min(len(names), dice.randint(0, 2)))
        names.append(f"{shape}-{number}")
        seconds = max(round(dice.uniform(-1, 2), 2), 0)  # a third end at once, so that residents keep a reserve
        plan[names[-1]] = {"inputs": inputs, "tasks": shapes[shape][1], "seconds": seconds}
    return plan


def expected_results(plan):
    """Each job's result depends on all before it, so a half-written input would show."""
    results = {}
    for name, job in plan.items():
        if name != TRAINING:
            results[name] = hashlib.sha256("".join([name, *map(results.get, job["inputs"])]).encode()).hexdigest()
    return results
