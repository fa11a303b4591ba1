"""The examples of docs/training/frameworks.md, on two nodes. Both save after 10, 20, 30 and 40 steps."""

import os
import re
import signal

import pytest
from support import faults
from support.harness import ROOT, wait_until

PAGE = ROOT / "docs/training/frameworks.md"
EXAMPLES = dict(re.findall(r"^```python\n# (\S+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S))
# The file that the kill cuts short, what is moved aside for that, and the final model
FILES = {
    "hf": ("checkpoint-20/trainer_state.json", "checkpoint-20", "model.safetensors"),
    "lightning": ("epoch=1-step=20.ckpt", "epoch=1-step=20.ckpt", "model.pt"),
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", FILES)
def test_an_ordinary_script_survives_a_kill_in_mid_save_and_a_term(setup, framework):
    cut, broken, model = FILES[framework]
    script = setup.write(f"{framework}_train.py", EXAMPLES[f"{framework}_train.py"])
    assert "sisyphus" not in script.read_text()
    setup.write("config.py", EXAMPLES[f"{framework}_config.py"].replace("Recovery()", "Recovery(after=0, grace=5)"))
    offline = "DEFAULT_ENVIRONMENT_SET['HF_HUB_OFFLINE'] = '1'"
    setup.settings(faults.arm(setup, ("kill_while_writing", 0, f"/out/{cut}$"), ("pause", 0, 33)) + offline)

    manager = setup.start_manager()
    wait_until(lambda: "pause" in faults.struck(setup) or manager.process.poll() is not None, 600)
    ranks = [process for process in setup.processes() if str(script) in process.cmdline()]
    assert len(ranks) == 2, manager.output
    for process in [*(rank.parent() for rank in ranks), *ranks]:  # workers and ranks, as a scheduler does
        process.send_signal(signal.SIGTERM)
    faults.release(setup)
    manager.wait(timeout_s=280)

    assert faults.first_steps(setup) == [1, 11, 31]
    assert os.listdir(setup.job("TrainingJob") / "output/out.aside.0001") == [broken]
    saved = os.listdir(setup / "output/model")
    assert model in saved
    assert sorted(re.findall(r"(?:checkpoint-|step=)(\d+)(?:\.ckpt)?$", "\n".join(saved), re.M)) == [
        "10",
        "20",
        "30",
        "40",
    ]
