"""Passes the policy to the generators and their episodes to the learner, and reports what was learnt."""

import argparse
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from common import Episodes, Policy, accept_workers

from sisyphus import runtime, training


def play(generators: list[Connection], step: int, policy: Policy | None) -> Episodes:
    """Without a policy, at random."""
    for generator in generators:
        generator.send((step, policy))
    return Episodes.joined([generator.recv() for generator in generators])


def learn(generators: list[Connection], learners: list[Connection], steps: int) -> Policy:
    while True:
        answers: list[tuple[int, Policy]] = [learner.recv() for learner in learners]
        step, policy = answers[0]  # after a restart, the learner knows how far it had come
        if step > steps:
            return policy
        episodes = play(generators, step, policy)
        for rank, learner in enumerate(learners):
            learner.send(episodes.share(rank, of=len(learners)))
        print(f"step {step}/{steps}: reward {episodes.mean_reward():.1f}")
        training.log_metrics(step, reward=episodes.mean_reward())
        runtime.report_progress(step, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    for name in ("--steps", "--generators", "--learners"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()

    generators, learners = accept_workers({"generator": options.generators, "learner": options.learners}).values()
    try:
        policy = learn(generators, learners, options.steps)
    except EOFError:
        if runtime.stop_requested():  # the learner has saved and left; without done(), the job goes on later
            return
        raise
    learnt, random = (play(generators, 0, player) for player in (policy, None))  # step 0 was never trained on
    np.savez(options.out / "policy.npz", **policy)  # type: ignore[arg-type]
    (options.out / "report.txt").write_text(
        f"Mean reward over {learnt.rewards.shape[1]} new episodes, of at most {len(learnt.rewards)}:\n"
        f"  learnt policy: {learnt.mean_reward():.1f}\n"
        f"  random policy: {random.mean_reward():.1f}\n"
    )
    training.done()
    for worker in (*generators, *learners):
        worker.send(None)


if __name__ == "__main__":
    main()
