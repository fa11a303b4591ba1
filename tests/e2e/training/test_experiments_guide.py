"""Follows docs/training/experiments.md, with its own files and commands."""

import os
import re
import textwrap
from pathlib import Path

import pytest
from support.harness import ROOT, SIS, wait_until

from sisyphus.training import read_metrics

PAGE = (ROOT / "docs/training/experiments.md").read_text()

# The run that the reader stops would be over before that.
WAIT_TO_BE_STOPPED = """
import time, transformers
from sisyphus import runtime

class Wait(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if args.learning_rate == 1 and state.global_step == 12:
            open({flag!r}, "w").close()
            while not runtime.stop_requested():
                time.sleep(0.1)

trainer.add_callback(Wait())
trainer.train()
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.M | re.S)


def start(setup, commands):
    path = f"{Path(SIS).parent}{os.pathsep}{os.environ['PATH']}"
    return setup.start("-ec", commands, command=["bash"], env={"PATH": path})


def shape(text):
    """The last digits depend on the versions of torch and transformers."""
    return " ".join(re.sub(r"(?<![\w.])\d+\.\d{3,}", "N", text).split())


def curves(setup, alias):
    return read_metrics(setup / f"alias/{alias}/output/metrics.jsonl")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_reader_sweeps_stops_a_run_and_continues_the_best_and_a_loser(setup):
    script, config, in_the_console, *additions = blocks("python")
    sweep, compare, stop = blocks("sh")
    shown_table, shown_warning = blocks("text")
    setup.write("train.py", script.replace("trainer.train()\n", WAIT_TO_BE_STOPPED.format(flag=str(setup / "waits"))))
    setup.write("config.py", config)

    manager = start(setup, sweep)
    wait_until(lambda: (setup / "waits").exists() or manager.process.poll() is not None, 600)
    assert re.search(r"sweep/lr1\.0 .*running", start(setup, compare).wait())
    start(setup, stop).wait()
    output = manager.wait(timeout_s=600)
    assert shape(shown_table) in shape(output) and "ERROR" not in output
    assert re.findall(r"sweep/(lr\S+)", start(setup, compare).wait()) == ["lr0.01", "lr0.001", "lr1.0"]
    assert [max(curves(setup, f"sweep/lr{rate}")["loss"]) for rate in (0.01, 0.001, 1.0)] == [60, 30, 10]

    *imports, frame = in_the_console.splitlines()
    assert "['sweep/lr0.01', " in setup.sis(
        "console", "--script", "-c", "\n".join([*imports, f"print(list({frame}['job']))"])
    )

    setup.write("config.py", config + "".join(textwrap.indent(one, "    ") for one in additions))
    output = setup.start_manager().wait(timeout_s=600)
    assert shape(shown_warning) in shape(output) and shape(shown_warning) in shape(setup.sis("why", "resumed"))
    best, longer, resumed = (curves(setup, alias) for alias in ("sweep/lr0.01", "longer", "resumed"))
    assert longer["learning_rate"][10] == pytest.approx(0.002 * 11 / 20)
    assert longer["eval_loss"][20] < best["eval_loss"][60]
    assert resumed["learning_rate"][70] == pytest.approx(0.01 * 11 / 80)
    assert list(curves(setup, "sweep/lr0.001")["eval_loss"]) == [10, 20, 30, 40, 50, 60]
    assert (setup / "output/second-chance/model.safetensors").exists()
