"""A training that shrinks and grows sees the samples, and ends with the weights, of one that never did."""

import json
import os
import re
from collections import defaultdict

import pytest
from support import faults
from support.elastic_site import await_nothing_left, configure, without
from support.harness import ROOT, wait_until
from support.slurm_site import node_state

pytestmark = [pytest.mark.disruptive, pytest.mark.slow, pytest.mark.timeout(1200)]

CONFIG = """
from sisyphus import tk
from sisyphus.jobs import Recovery, TrainingJob

def py():
    job = TrainingJob("train.py", nodes=3, min_nodes=2, rqmt={rqmt}, recover=Recovery(after=0, grace=5))
    tk.register_output("out", job.out_dir)
"""

SCRIPT = """
import json, os, time
import torch
from torch.nn.parallel import DistributedDataParallel
from sisyphus import runtime, training

SETUP, RUN = os.path.dirname(os.path.abspath(__file__)), int(os.environ["UPHILL_RESTART_COUNT"])
world = training.init()
torch.manual_seed(0)
inputs = torch.randn(100, 8)
targets = inputs.sum(1, keepdim=True).sin()
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
sampler = training.Sampler(len(inputs), batch_size=12)
checkpoints = training.Checkpoints(
    {"model": model, "optimizer": optimizer}, sampler=sampler, every=training.Timer(steps=10)
)
checkpoints.load()
for step, indices in sampler.steps(total=35):
    with open(f"{SETUP}/samples.{RUN}.{world.rank}", "a") as file:
        print(json.dumps([step.global_step, indices]), file=file)
    optimizer.zero_grad()
    (model(inputs[indices]) - targets[indices]).square().mean().backward()
    optimizer.step()
    if "has_faults" in os.listdir(SETUP) and (RUN, step.global_step) in [(0, 13), (1, 22)]:
        open(f"{SETUP}/waits.{RUN}.{world.rank}", "w").close()
        while not runtime.stop_requested():
            time.sleep(0.05)
    checkpoints.after_step(step)
if world.rank == 0:
    with open(os.path.join(os.environ["UPHILL_CHECKPOINT_DIR"], "../out/weights.json"), "w") as file:
        json.dump(torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), file)
training.done()
"""

THREE_LOCAL_NODES = "def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine(cpus=3)\n"


def batches(setup, run):
    """By step, over all ranks."""
    found = defaultdict(list)
    for file in setup.path.glob(f"samples.{run}.*"):
        for step, indices in map(json.loads, file.read_text().splitlines()):
            found[step] += indices
    return {step: sorted(indices) for step, indices in found.items()}


def await_waiting(site, run, ranks):
    wait_until(lambda: {f"waits.{run}.{rank}" for rank in range(ranks)} <= set(os.listdir(site.path)), 400)


@pytest.mark.parametrize("engine", ["site", "hosts"])
def test_three_nodes_then_two_then_three_train_the_model_of_an_unbroken_run(request, engine, setup):
    site = request.getfixturevalue(engine)
    site.write("config.py", CONFIG.format(rqmt=configure(site, "HEARTBEAT_TIMEOUT = 15") | {"mem": 2}))
    site.write("train.py", SCRIPT)
    site.write("has_faults")
    manager = site.start_manager()
    await_waiting(site, 0, 3)
    with without("node1"):
        await_waiting(site, 1, 2)
        if engine == "site":
            wait_until(lambda: node_state("node1").startswith("down"))
    manager.wait()
    await_nothing_left(site)

    setup.settings(THREE_LOCAL_NODES)
    setup.write("config.py", CONFIG.format(rqmt={}))
    setup.write("train.py", SCRIPT)
    setup.manager()

    assert [len(list(site.path.glob(f"samples.{run}.*"))) for run in range(4)] == [3, 2, 3, 0]
    expected, seen = batches(setup, 0), [batches(site, run) for run in range(3)]
    assert min(seen[1]) == 11 and min(seen[2]) == max(seen[1]) + 1 and max(seen[2]) == 35
    assert all(batch == expected[step] for run in seen for step, batch in run.items())
    ours, theirs = (json.loads((one / "output/out/weights.json").read_text()) for one in (site, setup))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert len(site.submissions("TrainingJob")) == 1


def prepare_trainer(setup, rqmt):
    """The manual's example, without dropout."""
    page = (ROOT / "docs/training/frameworks.md").read_text()
    examples = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```$", page, re.M | re.S))
    script = examples["hf_train.py"].replace("n_head=2", "n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0")
    assert "pdrop" in script and "sisyphus" not in script
    setup.write("hf_train.py", script)
    config = examples["hf_config.py"]
    for old, new in [
        ("40),", "40, '--gradient_accumulation_steps', TrainingJob.accumulation(1), '--learning_rate', 1e-3),"),
        ("nodes=2,", "nodes=2, min_nodes=1,"),
        ('{"mem": 2}', str(rqmt | {"mem": 2})),
        ("Recovery()", "Recovery(after=0, grace=5)"),
    ]:
        assert old in config
        config = config.replace(old, new)
    setup.write("config.py", config)


@pytest.mark.parametrize("engine", ["site", "hosts"])
def test_a_trainer_script_that_goes_from_two_nodes_to_one_trains_the_same_model(request, engine, setup):
    from safetensors.numpy import load_file

    site, offline = request.getfixturevalue(engine), "DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'\n"
    rqmt = configure(site, f"HEARTBEAT_TIMEOUT = 15\n{offline}{faults.arm(site, ('hang', 0, 23))}")
    prepare_trainer(site, rqmt | {"exclude": "node3"})
    manager = site.start_manager()
    wait_until(lambda: faults.struck(site), 500)
    with without("node1"):
        manager.wait(timeout_s=500)
    await_nothing_left(site)

    setup.settings(offline)
    prepare_trainer(setup, {})
    setup.manager()

    assert faults.first_steps(site) == [1, 21] and len(site.submissions("TrainingJob")) == 1
    ours, theirs = (load_file(one / "output/model/model.safetensors") for one in (site, setup))
    assert max(abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5
    assert {"rng_state.pth"} == {file.name for file in site.path.glob("output/model/checkpoint-40/rng_*")}
