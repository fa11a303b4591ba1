"""Improves the policy by REINFORCE. Its ranks form a process group, and hold all the state that a restart needs."""

import argparse

import numpy as np
import torch
from common import Array, Episodes, call_controller
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sisyphus import training

DISCOUNT = 0.99
WIDTH = 32
STEPS_PER_CHECKPOINT = 10


def advantages(rewards: Array) -> Array:
    """How much more reward followed each action than followed the others at that time."""
    returns = rewards.copy()
    for time in reversed(range(len(rewards) - 1)):
        returns[time] += DISCOUNT * returns[time + 1]
    return np.asarray((returns - returns.mean(axis=1, keepdims=True)) / (returns.std(axis=1, keepdims=True) + 1e-6))


def loss_of(model: nn.Module, episodes: Episodes, device: torch.device) -> torch.Tensor:
    happened = episodes.rewards > 0
    arrays = episodes.states, episodes.actions, advantages(episodes.rewards)
    states, actions, weights = (torch.from_numpy(array[happened]).to(device) for array in arrays)
    surprise = nn.functional.binary_cross_entropy_with_logits(model(states)[:, 0], actions, reduction="none")
    return (weights * surprise).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()

    world = training.init()
    torch.manual_seed(options.seed)
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)).to(world.device)
    replicated = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
    every = training.Timer(steps=STEPS_PER_CHECKPOINT)
    checkpoints = training.Checkpoints({"model": model, "optimizer": optimizer}, every=every)
    step = checkpoints.load().next_step.global_step

    controller = call_controller()
    while True:
        controller.send((step, {name: weights.cpu().numpy() for name, weights in model.state_dict().items()}))
        if (episodes := controller.recv()) is None:
            training.done()
            return
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(replicated, episodes, world.device))
        optimizer.step()
        checkpoints.after_step(step)
        step += 1


if __name__ == "__main__":
    main()
