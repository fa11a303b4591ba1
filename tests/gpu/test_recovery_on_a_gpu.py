"""Faults in trainings that hold a real GPU."""

import ast
import re

import pytest
from support import faults
from support import training_lab as lab
from support.harness import ROOT, wait_until

from sisyphus.training import read_metrics

MIXED_PRECISION = """
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from sisyphus import training

name, parallel, background = sys.argv[1], sys.argv[2], sys.argv[3] == "background"
was_initialised = torch.cuda.is_initialized()
world = training.init()
torch.manual_seed(0)
data = torch.rand(64, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5), torch.nn.Linear(64, 4)).to(world.device)
if parallel == "fsdp":
    model = fully_shard(model, mesh=world.mesh["data"])
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
scaler = torch.amp.GradScaler(world.device.type, growth_interval=4)
sampler = training.Sampler(data, batch_size=8)
roles = {"model": model, "optimizer": optimizer, "scaler": scaler}
checkpoints = training.Checkpoints(roles, sampler=sampler, every=training.Timer(steps=5), background=background)
first = checkpoints.load().next_step.global_step
loader = DataLoader(data, batch_sampler=sampler, num_workers=1, pin_memory=torch.cuda.is_available())
for step, batch in sampler.steps(loader, epochs=3):
    with torch.autocast(world.device.type):
        loss = model(batch.to(world.device)).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    training.log_metrics(step.global_step, loss=loss)
    checkpoints.after_step(step)
    if (name, RUN, RANK, step.global_step) == ("broken", 0, 0, 12):
        tell("at-the-fault")
        wait_for("strike")
        os.kill(os.getpid(), signal.SIGKILL)
tell(f"{name}.{RANK}", first=first, loss=loss.item(), scale=scaler.get_scale(), was_initialised=was_initialised)
training.done()
"""

MISHAPS = """
import torch
from sisyphus import training

world = training.init()
if sys.argv[1] == "memory":
    torch.empty(1 << 42, dtype=torch.uint8, device=world.device)
elif RUN == 0:
    torch.ones(4, device=world.device)[torch.tensor([9], device=world.device)].sum().item()
tell(total=torch.ones(4, device=world.device).sum().item())
training.done()
"""

BUSY = """
import torch

square = torch.rand(4096, 4096, device="cuda")
gigabyte = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
while "told.end" not in os.listdir(SETUP):
    (square @ square).sum().item()
"""

PAGE = (ROOT / "docs/training/frameworks.md").read_text()
EXAMPLES = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```$", PAGE, re.M | re.S))


@pytest.fixture
def real_gpu(gpus):
    if not gpus:
        pytest.skip("needs a GPU")


def has_standby_with_torch(site, rank):
    others = (one for one in site.processes() if one.pid != rank["pid"] and one.ppid() == rank["parent"])
    return any("libtorch_python" in library.path for one in others for library in one.memory_maps())


@pytest.mark.parametrize(("parallel", "saves"), [("ddp", "background"), ("fsdp", "plain")])
def test_a_standby_resumes_mixed_precision_exactly(site, gpus, parallel, saves):
    lab.prepare(site, "", MIXED_PRECISION)
    site.config(f"""
        from sisyphus.jobs import Recovery, TrainingJob
        for name in ("broken", "unbroken"):
            size = dict(procs_per_node={gpus or 1}, rqmt=dict(gpu={gpus}))
            job = TrainingJob("train.py", [name, {parallel!r}, {saves!r}], recover=Recovery(standby=True), **size)
            job.add_alias(name)
            tk.register_output(name, job.out_dir)
    """)
    manager = site.start_manager()
    rank = lab.told(site, "at-the-fault")
    wait_until(lambda: has_standby_with_torch(site, rank), 100)
    wait_until((site / "alias/broken/output/checkpoints/step-10/uphill.whole").exists)
    lab.release(site, "strike")
    manager.wait()

    broken, unbroken = lab.told(site, "broken.0"), lab.told(site, "unbroken.0")
    assert (broken["first"], broken["was_initialised"]) == (11, False)
    assert (broken["loss"], broken["scale"]) == (unbroken["loss"], unbroken["scale"])
    log = (site / "alias/broken/log.run.1.rank0").read_text()
    assert re.search("Warm start: its standby had imported .*torch", log) and "initialises the GPU" not in log, log


def test_a_standby_notices_a_library_that_starts_cuda_without_torch(site, real_gpu):
    code = """
        import ctypes
        from sisyphus.worker.warm_start import _has_touched_gpu
        before = _has_touched_gpu()
        print(before, ctypes.CDLL("libcuda.so.1").cuInit(0), _has_touched_gpu())
    """
    assert "False 0 True" in site.python(code).splitlines()


def test_a_full_gpu_is_named_as_the_cause_and_raises_no_host_memory(site, real_gpu):
    lab.prepare(site, "['memory'], rqmt={'gpu': 1}", MISHAPS)
    assert "CUDA out of memory" in site.manager(status=1)
    assert "CUDA out of memory" in site.sis("why", "TrainingJob", status=None)
    assert len(lab.submissions(site)) == 1


def test_a_restart_gets_a_working_gpu_after_a_kernel_has_failed(site, real_gpu):
    lab.prepare(site, "['kernel'], rqmt={'gpu': 1}, recover=Recovery(after=0)", MISHAPS)
    output = site.manager()
    assert lab.told(site, "1.0")["total"] == 4
    assert "device-side assert" in output


def test_the_usage_file_has_the_gpus_load_and_memory(site, real_gpu):
    site.write(
        "settings.py", (site / "settings.py").read_text() + "PLOGGING_INTERVAL = PLOGGING_UPDATE_FILE_PERIOD = 1"
    )
    lab.prepare(site, "rqmt={'gpu': 1}", BUSY)
    manager = site.start_manager()

    def is_busy():
        peaks = [ast.literal_eval(file.read_text())["max"] for file in site.path.glob("work/**/usage.run.1")]
        return any(peak.get("gpu", 0) > 50 and peak["gpu_mem"] > 1 for peak in peaks)

    wait_until(is_busy, 100)
    lab.release(site, "end")
    manager.wait()


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_a_frameworks_script_resumes_after_a_kill(site, gpus, framework):
    pytest.importorskip({"hf": "transformers", "lightning": "lightning"}[framework])
    script, config = EXAMPLES[f"{framework}_train.py"], EXAMPLES[f"{framework}_config.py"]
    config = config.replace("nodes=2", "nodes=1").replace('{"mem": 2}', f'{{"mem": 2, "gpu": {min(gpus, 1)}}}')
    if gpus:
        script = script.replace('accelerator="cpu"', 'accelerator="cuda"')
        config = config.replace('"--use_cpu", "--ddp_backend", "gloo"', '"--bf16"')
    script = script.replace("(160, 16)", "(80, 16)") + "print('Used the GPU:', torch.cuda.max_memory_allocated() > 0)\n"
    site.write(f"{framework}_train.py", script)
    site.write("config.py", config)
    settings = faults.arm(site, ("kill", 0, 15)) + "DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'\n"
    site.write("settings.py", (site / "settings.py").read_text() + settings)
    site.manager()
    assert faults.first_steps(site) == [1, 11]
    assert list(read_metrics(site.job("TrainingJob") / "output/metrics.jsonl")["loss"]) == [10, 20, 30, 40]
    assert f"Used the GPU: {bool(gpus)}" in lab.log(site, ".rank0")
