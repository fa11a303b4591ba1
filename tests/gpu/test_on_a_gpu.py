"""What only a real GPU can show: `make test-gpu`. With two it also shows that ranks keep apart."""

import os
import re
import shutil
from pydoc_data.topics import topics

import pytest
from support.harness import ROOT
from support.training_lab import log, prepare, told

from sisyphus.base import measuring, visible_gpus

REDUCE = """
import torch, torch.distributed as dist
from sisyphus import training

world = training.init(**ARGUMENTS)
total = torch.ones(1, device=world.device)
dist.all_reduce(total, group=world.mesh.get_group("data"))
facts = {"device": str(total.device), "total": total.item(), "backend": dist.get_backend()}
tell(**facts, seen=torch.cuda.device_count(), stop=training.should_stop())
training.done()
"""

TRAIN = """
import torch
from sisyphus import training

world = training.init()
torch.manual_seed(world.rank)
model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5), torch.nn.Linear(64, 1)).to(world.device)
replicated = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
ema = {name: one.clone() for name, one in model.state_dict().items()}
checkpoints = training.Checkpoints({"model": model, "optimizer": optimizer, "ema": ema})
first = checkpoints.load().next_step.global_step
for step in range(first, int(sys.argv[2]) + 1):
    optimizer.zero_grad()
    replicated(torch.rand(8, 4, device=world.device)).square().mean().backward()
    optimizer.step()
    for name, one in model.state_dict().items():
        ema[name].lerp_(one, 0.1)
path = checkpoints.save(step)
devices = sorted({str(one.device) for one in ema.values()})
tell(f"{sys.argv[1]}.{RANK}", first=first, path=path, devices=devices, ema={k: v.tolist() for k, v in ema.items()})
training.done()
"""

BACKGROUND = """
import threading, torch
from sisyphus import training

def roles():
    return {"model": torch.nn.Linear(2048, 2048, bias=False).to(world.device), "ema": {}}

world, may_write = training.init(), threading.Event()
live, loaded, seen = roles(), roles(), []
checkpoints = training.Checkpoints(live, background=True)
sys.addaudithook(lambda event, arguments: event == "open" and ".distcp" in str(arguments[0]) and may_write.wait())
for step in (1, 2):
    may_write.clear()
    live["ema"]["weight"] = torch.full([8], step, device=world.device)
    torch.nn.init.constant_(live["model"].weight, step)  # a GPU may not have done that yet when save() begins
    path = checkpoints.save(step)
    torch.nn.init.zeros_(live["model"].weight)
    live["ema"]["weight"].zero_()
    may_write.set()
    for _ in range(100):
        torch.distributed.all_reduce(live["model"].weight.data[0])
    training.load_checkpoint(path, **loaded)
    seen.append([loaded["model"].weight.unique().tolist(), loaded["ema"]["weight"].unique().tolist()])
contexts = [f"cuda:{index}" for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
tell(seen=seen, device=str(loaded["ema"]["weight"].device), contexts=contexts)
training.done()
"""

NVML = """
import os, time, torch
from sisyphus.base.measuring import Gpus

def used():
    return Gpus(1, os.environ.get("CUDA_VISIBLE_DEVICES")).measure()

square = torch.rand(4096, 4096, device="cuda")
before = used()["gpu_mem"]
gigabyte = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
deadline = time.monotonic() + 60
while not used()["gpu"] and time.monotonic() < deadline:
    (square @ square).sum().item()
print(time.monotonic() < deadline, used()["gpu_mem"] - before > 0.9)
"""


def devices(gpus):
    """By rank. A rehearsal has two."""
    return [f"cuda:{index}" for index in range(gpus)] or ["cpu", "cpu"]


def reduce(site, ranks, gpus, status=0, **arguments):
    prepare(site, f"procs_per_node={ranks}, rqmt={{'gpu': {gpus}}}", f"ARGUMENTS = {arguments}{REDUCE}")
    site.manager(status=status)


@pytest.mark.parametrize("arguments", [{}, {"timeout": 300}], ids=["torch's groups", "our groups"])
def test_each_rank_takes_its_own_gpu_and_nccl_adds_up(site, gpus, arguments):
    ranks = len(devices(gpus))
    reduce(site, ranks, gpus, **arguments)
    for rank, device in enumerate(devices(gpus)):
        wanted = {"device": device, "total": ranks, "backend": "nccl" if gpus else "gloo", "seen": gpus, "stop": False}
        assert told(site, f"0.{rank}").items() >= wanted.items()


def test_a_task_that_asks_for_no_gpu_sees_none(site):
    reduce(site, 1, 0)
    assert told(site, "0.0").items() >= {"device": "cpu", "seen": 0}.items()


def test_two_ranks_on_one_gpu_are_refused(site, gpus):
    if not gpus:
        pytest.skip("needs a GPU")
    reduce(site, 2, 1, status=1)
    assert "The ranks [0, 1] would share cuda:0" in log(site, ".rank0") + log(site, ".rank1")


def test_two_ranks_share_a_gpu_over_gloo(site, gpus):
    reduce(site, 2, min(gpus, 1), backend="gloo")
    assert told(site, "0.1").items() >= {"device": devices(gpus)[0], "total": 2}.items()


def test_a_resumed_run_equals_an_unbroken_one_and_loads_on_a_cpu(site, gpus):
    prepare(site, "", TRAIN)
    site.config(f"""
        from sisyphus.jobs import TrainingJob
        def train(name, steps, **more):
            size = dict(procs_per_node={len(devices(gpus))}, rqmt=dict(gpu={gpus}))
            job = TrainingJob("train.py", [name, steps], **size, **more)
            tk.register_output(name, job.out_dir)
            return job
        train("unbroken", 6)
        train("resumed", 6, init_from=train("half", 3).last_checkpoint)
    """)
    site.manager()
    for rank, device in enumerate(devices(gpus)):
        unbroken, resumed = told(site, f"unbroken.{rank}"), told(site, f"resumed.{rank}")
        assert (resumed["first"], resumed["devices"], resumed["ema"]) == (4, [device], unbroken["ema"])

    code = f"""
        import torch
        from sisyphus import training
        ema, model = {{}}, torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
        training.load_checkpoint({resumed["path"]!r}, model=model, ema=ema)
        print(ema["2.bias"].device, ema["2.bias"].tolist())
    """
    output = site.python(code, env=visible_gpus.showing([], site.env))
    assert f"cpu {resumed['ema']['2.bias']}" in output.splitlines()


def test_a_background_save_holds_its_own_step_beside_nccl_and_touches_no_other_gpu(site, gpus):
    prepare(site, f"procs_per_node={len(devices(gpus))}, rqmt={{'gpu': {gpus}}}", BACKGROUND)
    site.manager()
    for rank, device in enumerate(devices(gpus)):
        wanted = {"seen": [[[1], [1]], [[2], [2]]], "device": device, "contexts": [device] if gpus else []}
        assert told(site, f"0.{rank}").items() >= wanted.items()


def test_nvml_reports_load_and_memory_and_names_the_gpu(site, gpus):
    if not gpus:
        pytest.skip("needs a GPU")
    first = (visible_gpus.visible(os.environ) or ["0"])[0]
    assert measuring.gpu_uuid(first).startswith("GPU-")
    output = site.python(NVML, env={visible_gpus.CUDA: first})
    assert "True True" in output.splitlines()


def test_the_main_recipe_beats_its_baseline(site, gpus):
    shutil.copytree(ROOT / "recipes", site / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    site.write("settings.py", (site / "settings.py").read_text() + 'IMPORT_PATHS = ["config", "recipes"]\n')
    nodes = len(devices(gpus))
    config = re.sub(r"\bsteps=\d+", "steps=250", (ROOT / "config.py").read_text()).replace("nodes=2", f"nodes={nodes}")
    site.write("config.py", config)
    (site / "text.txt").write_bytes("\n".join(topics.values()).encode())
    site.manager("config.py", env={"TEXT": "text.txt"})
    assert f"rank 0 of {nodes} on {devices(gpus)[0]}" in (site / "alias/train/log.run.1.rank0").read_text()
    report = (site / "output/report.txt").read_text(encoding="utf-8")
    model, baseline = map(float, re.findall(r"([\d.]+) bits per byte", report))
    assert model < baseline - 1
