"""A small training whose result shows every step, sample and random number. It logs like the other tasks."""

import hashlib
import os
import sys
import time
from pathlib import Path

import evidence
import torch
from torch.nn.parallel import DistributedDataParallel

from sisyphus import runtime, training

out, log = Path(sys.argv[2]), os.environ["EVIDENCE"]
address = "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
run = {"task": "training.run.1", "run": address, "node": int(os.environ["RANK"])}
evidence.testify(
    log, event="start", hosts=runtime.job_nodes(), markers=evidence.markers(out.parents[1], run["task"]), **run
)

world = training.init()
torch.manual_seed(0)
data = torch.randn(500, 9)
torch.manual_seed(1 + world.rank)
layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
model = DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
sampler = training.Sampler(len(data), batch_size=20)
checkpoints = training.Checkpoints(
    {"model": model, "optimizer": optimizer}, sampler=sampler, every=training.Timer(steps=10)
)
checkpoints.load()
for step, indices in sampler.steps(total=200):
    evidence.testify(log, event="beat", step=step.global_step, **run)
    loss = (model(data[indices, :8]) - data[indices, 8:]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(float(os.environ["STEP_SECONDS"]))
    checkpoints.after_step(step)

if world.rank == 0:
    weights = b"".join(tensor.numpy().tobytes() for tensor in layers.state_dict().values())
    (out / "result").write_text(hashlib.sha256(weights).hexdigest())
evidence.testify(log, event="end", **run)
torch.distributed.barrier()
training.done()
