"""Plays the cart and pole of Barto, Sutton and Anderson (1983) with whatever policy the controller sends."""

import argparse
import contextlib
import os

import numpy as np
from common import Array, Episodes, Policy, call_controller

LONGEST_EPISODE = 200
GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
END_OF_TRACK, STEEPEST = 2.4, np.radians(12)


def pushed(states: Array, to_right: Array) -> Array:
    """The states a moment later. Each has position, speed, angle and turning speed."""
    _, speed, angle, turning = states.T
    sin, cos, mass = np.sin(angle), np.cos(angle), CART_MASS + POLE_MASS
    push = (np.where(to_right, FORCE, -FORCE) + POLE_MASS * HALF_LENGTH * turning**2 * sin) / mass
    tipping = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
    acceleration = push - POLE_MASS * HALF_LENGTH * tipping * cos / mass
    return np.asarray(states + TIME_STEP * np.stack([speed, acceleration, turning, tipping], axis=1))


def chance_of_right(policy: Policy | None, states: Array) -> Array:
    if policy is None:
        return np.full(len(states), 0.5)
    hidden = np.tanh(states @ policy["0.weight"].T + policy["0.bias"])
    return np.asarray(1 / (1 + np.exp(-(hidden @ policy["2.weight"][0] + policy["2.bias"]))))


def play(policy: Policy | None, count: int, random: np.random.Generator) -> Episodes:
    states, standing = random.uniform(-0.05, 0.05, (count, 4)), np.ones(count, bool)
    moments = []
    for _ in range(LONGEST_EPISODE):
        actions = random.random(count) < chance_of_right(policy, states)
        moments.append((states, actions, standing))
        states = np.where(standing[:, None], pushed(states, actions), states)
        standing = standing & (abs(states[:, 0]) < END_OF_TRACK) & (abs(states[:, 2]) < STEEPEST)
    return Episodes(*(np.array(arrays, np.float32) for arrays in zip(*moments, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--episodes", "--seed"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()

    controller, index = call_controller(), int(os.environ["UPHILL_GROUP_INDEX"])
    with contextlib.suppress(EOFError):  # the controller is gone, and its log says why
        for step, policy in iter(controller.recv, None):
            # Seeded by the step, so that a restart plays the same episodes and there is nothing to save.
            controller.send(play(policy, options.episodes, np.random.default_rng([options.seed, step, index])))


if __name__ == "__main__":
    main()
