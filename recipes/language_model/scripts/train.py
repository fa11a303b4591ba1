"""Trains a byte-level language model with DistributedDataParallel. It also runs under plain torchrun."""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sisyphus import runtime

EMBEDDING_SIZE = 24
MOST_EPOCHS = 12  # or the model would learn a short text by heart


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


def join_ranks() -> torch.device:
    """The rank, the world size and the master's address all come from the environment."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def train(options: argparse.Namespace, device: torch.device) -> ByteModel:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    rows = windows(options.text.read_bytes(), options.context)
    steps = min(options.steps, math.ceil(MOST_EPOCHS * len(rows) / options.batch_size))

    torch.manual_seed(options.seed + rank)
    model = ByteModel(options.context, options.width).to(device)
    replicated = DistributedDataParallel(model)  # starts every rank from rank 0's weights
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=steps)
    order = torch.Generator().manual_seed(options.seed)  # all ranks draw the same batch, and each takes its share

    for step in range(1, steps + 1):
        batch = torch.randint(len(rows), (options.batch_size,), generator=order)
        loss = mean_bits(replicated, rows[batch[rank::world_size]].to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        runtime.report_progress(step, steps)
        if step % 100 == 0 or step == steps:
            print(f"rank {rank} of {world_size} on {device}, step {step}/{steps}: {loss.item():.3f} bits per byte")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    for name in ("--context", "--width", "--steps", "--batch-size", "--seed"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()

    model = train(options, join_ranks())
    if dist.get_rank() == 0:
        shape = {"context": options.context, "width": options.width}
        torch.save({"shape": shape, "weights": model.cpu().state_dict()}, options.out / "model.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
