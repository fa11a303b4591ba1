"""Trains a byte-level language model with DistributedDataParallel. It also runs under torchrun, or alone.

However often it is stopped or killed, it ends with the same weights. With other ranks, only its dropout differs.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sisyphus import training

EMBEDDING_SIZE = 24
MOST_EPOCHS = 12  # or the model would learn a short text by heart
CHECKPOINTS = 3  # in a training, besides those for a stop or after ten minutes
POINTS_IN_CURVE = 100


class ByteModel(nn.Module):
    """Predicts a byte from the `context` bytes before it."""

    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.context = context
        self.layers = nn.Sequential(
            nn.Embedding(256, EMBEDDING_SIZE),
            nn.Flatten(),
            nn.Linear(context * EMBEDDING_SIZE, width),
            nn.LayerNorm(width),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(width, 256),
        )

    def forward(self, contexts: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(contexts)
        return logits


def windows(text: bytes, context: int) -> torch.Tensor:
    """One row for each byte of the text: its context, then the byte. The rows are views, not copies."""
    padded = torch.frombuffer(bytearray(b"\n" * context + text), dtype=torch.uint8)
    return padded.unfold(0, context + 1, 1)


def mean_bits(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.long()
    return nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1]) / math.log(2)


def train(options: argparse.Namespace, world: training.World, shape: dict[str, int]) -> ByteModel:
    rows = windows(options.text.read_bytes(), options.context)
    steps = min(options.steps, math.ceil(MOST_EPOCHS * len(rows) / options.batch_size))
    sampler = training.Sampler(len(rows), min(options.batch_size, len(rows)), seed=options.seed)

    torch.manual_seed(options.seed + world.rank)
    model = ByteModel(**shape).to(world.device)
    replicated = DistributedDataParallel(model)  # starts every rank from rank 0's weights
    # After its first pass it sums gradients in another order. Make that pass now, or each restart would show.
    torch.autograd.backward(mean_bits(replicated, rows[:1].to(world.device)))
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=steps)

    logging_timer = training.Timer(steps=math.ceil(steps / POINTS_IN_CURVE))
    checkpoints = training.Checkpoints(
        {"shape": shape, "model": model, "optimizer": optimizer, "schedule": schedule},
        every=training.Timer(steps=math.ceil(steps / CHECKPOINTS), seconds=600),
        sampler=sampler,
        background=True,
    )
    checkpoints.load()
    for step, indices in sampler.steps(total=steps):
        loss = mean_bits(replicated, rows[indices].to(world.device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        if logging_timer.is_due(step):
            training.log_metrics(step.global_step, bits_per_byte=loss)
        if step.global_step % 100 == 0 or step.global_step == steps:
            place = f"rank {world.rank} of {world.size} on {world.device}"
            print(f"{place}, step {step.global_step}/{steps}: {loss.item():.3f} bits per byte")
        if step.global_step == steps:
            checkpoints.save(step)
        checkpoints.after_step(step)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    for name in ("--context", "--width", "--steps", "--batch-size", "--seed"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()

    world = training.init()
    shape = {"context": options.context, "width": options.width}
    model = train(options, world, shape)
    if world.rank == 0:
        torch.save({"shape": shape, "weights": model.cpu().state_dict()}, options.out / "model.pt")
    training.done()


if __name__ == "__main__":
    main()
