"""How a script pauses, begins from another's checkpoint, and ends. The scripts are in rank_scenarios.py."""

import json
import os

import pytest
from support import ranks

from sisyphus.base.invocation import CONTEXT_VARIABLE
from sisyphus.model.task_context import TaskContext
from sisyphus.store.gang_files import ALERTED, PAUSING, GenerationFiles


def steps_in(folder):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(folder))


def pausing_at(step, folder):
    files = (str(folder / name) for name in ("stop", "progress", "board"))
    context = TaskContext(1, ["here"], 0, "127.0.0.1", 0, 0, 0, 1, None, *files, pause_at=step)
    return {CONTEXT_VARIABLE: json.dumps(context._asdict())}


def flags(folder):
    return GenerationFiles(str(folder / "board")).flags()


@pytest.mark.parametrize("background", [False, True], ids=["plain", "in the background"])
def test_after_step_saves_and_exits_at_the_pause(tmp_path, background):
    paused = ranks.run(tmp_path, 2, "pause", env=pausing_at(3, tmp_path), total=9, background=background)
    assert [rank.result for rank in paused] == [None, None]
    assert (steps_in(tmp_path / "checkpoints"), flags(tmp_path)) == ([3], {PAUSING, ALERTED})


@pytest.mark.parametrize(("asks", "reporters"), [("runtime", (0, 1)), ("runtime", ()), ("training", (0,))])
def test_a_script_that_saves_by_itself_is_asked_to_stop_at_the_pause(tmp_path, asks, reporters):
    paused = ranks.run(tmp_path, 2, "pause", env=pausing_at(3, tmp_path), total=9, asks=asks, reporters=reporters)
    assert ([rank.result for rank in paused], flags(tmp_path)) == ([3, 3], {PAUSING, ALERTED})


@pytest.mark.parametrize(("asks", "reporters"), [(None, (0,)), (None, ()), ("runtime", (0, 1))])
def test_the_last_step_is_no_pause(tmp_path, asks, reporters):
    ended = ranks.run(tmp_path, 2, "pause", env=pausing_at(3, tmp_path), total=3, asks=asks, reporters=reporters)
    assert ([rank.result for rank in ended], flags(tmp_path)) == (["ended", "ended"], set())
