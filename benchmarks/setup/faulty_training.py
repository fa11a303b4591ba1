"""A plain DDP script whose rank 1 dies on a schedule. Usage: faulty_training.py FOLDER FAULTS SECONDS_BETWEEN

It trains for one interval beyond the last fault, and leaves its times in FOLDER.
"""

import os
import sys
import time
from pathlib import Path

STEP_S = 0.1  # for which a rank would wait for its GPU
STEPS_PER_SAVE = 10


def main(folder: Path, faults: int, interval_s: float) -> None:
    def record(name: str, *values: object) -> None:
        with open(folder / name, "a") as file:
            print(*values, file=file)

    def lines(name: str) -> list[str]:
        return (folder / name).read_text().splitlines() if (folder / name).exists() else []

    rank, run = int(os.environ["RANK"]), len(lines("deaths"))
    memory = {line.split()[0]: line.split()[1] for line in Path("/proc/self/smaps_rollup").read_text().splitlines()}
    record("memory", run, memory["Rss:"], memory["Private_Dirty:"])

    import torch

    # torchrun keeps its store through restarts, and Gloo would find the addresses of dead ranks in it.
    store, _, size = next(torch.distributed.rendezvous("env://"))
    store = torch.distributed.PrefixStore(str(run), store)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.Adam(model.parameters())
    step = max((int(file.stem.partition("-")[2]) for file in folder.glob("step-*.pt")), default=0)
    first_save = step + STEPS_PER_SAVE  # on a slow machine a fault waits for it, or no run would get anywhere
    if step:
        state = torch.load(folder / f"step-{step}.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    while True:
        optimizer.zero_grad()
        model(torch.randn(32, 256)).square().mean().backward()
        time.sleep(STEP_S)
        optimizer.step()
        step += 1
        if rank == 0:
            record("steps", run, step, time.time())
            if step % STEPS_PER_SAVE == 0:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "draft")
                (folder / "draft").rename(folder / f"step-{step}.pt")
        elapsed_s = time.time() - float(lines("steps")[0].split()[2]) if rank == 0 else 0
        is_due = torch.tensor(elapsed_s > (run + 1) * interval_s and step >= first_save)
        torch.distributed.broadcast(is_due, 0)
        if is_due and run == faults:
            return torch.distributed.destroy_process_group()
        if is_due and rank == 1:
            record("deaths", time.time())
            os._exit(1)


main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
