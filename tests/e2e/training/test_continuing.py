"""How a script pauses, begins from another's checkpoint, and ends. The scripts are in rank_scenarios.py."""

import json
import os
import subprocess
import sys

import pytest
from support import ranks

from sisyphus.base.invocation import CONTEXT_VARIABLE
from sisyphus.model.task_context import TaskContext
from sisyphus.store.gang_files import ALERTED, PAUSING, GenerationFiles
from sisyphus.store.training_notes import warnings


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


def in_job(folder, init_from=None, **more):
    """The variables of a training whose job has this folder."""
    for name in (".uphill", "output/checkpoints"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    start = {} if init_from is None else {"UPHILL_INIT_FROM": init_from}
    return {"UPHILL_CHECKPOINT_DIR": folder / "output/checkpoints", **start, **more}


def tune(folder, total, size=1, env=None, **arguments):
    """What rank 0 began and ended with."""
    return ranks.run(folder, size, "tune", env=env or in_job(folder), total=total, **arguments)[0].result


def test_init_roles_loads_only_those_and_a_restart_has_its_own_checkpoints(tmp_path):
    fresh, old = tune(tmp_path / "old", 6)
    env = in_job(tmp_path, tmp_path / "old/output/checkpoints/step-6", UPHILL_INIT_ROLES="model")
    began, _ = tune(tmp_path, 3, size=2, env=env, lr=0.01)
    assert began == fresh | {"weights": old["weights"], "lr": 0.01}
    began, _ = tune(tmp_path, 4, env=env, lr=0.01)
    assert (began["step"], began["momenta"], began["notes"], warnings(tmp_path)) == (4, 2, {"steps": 3}, [])

    for roles, complaint in {"model,modle": "init_roles names modle, but", "schedule": "has no role schedule"}.items():
        env = in_job(tmp_path / roles, env["UPHILL_INIT_FROM"], UPHILL_INIT_ROLES=roles)
        assert complaint in ranks.run(tmp_path, 1, "tune", env=env, total=1, schedule="cosine", status=1)[0].log


@pytest.mark.parametrize(("schedule", "name"), [(None, "lr"), ("by hand", None), ("cosine", "base_lrs")])
def test_a_restored_rate_is_reported_only_if_it_overrides_a_changed_one(tmp_path, schedule, name):
    for total in (3, 6):
        tune(tmp_path / "old", total, schedule=schedule)
    assert warnings(tmp_path / "old") == []
    if name is None:  # nothing tells whether a rate that the script sets in each step depends on the restored one
        return
    env = in_job(tmp_path, tmp_path / "old/output/checkpoints/step-6")
    for total in (9, 12):
        tune(tmp_path, total, env=env, lr=0.001, schedule=schedule)
    tune(tmp_path / "old", 9, lr=0.001, schedule=schedule)
    [warning] = warnings(tmp_path)
    assert f"{name} is 0.1, and not 0.001" in warning
    assert 'init_roles=["model"]' in warning
    assert warnings(tmp_path / "old") == [warning]


def test_a_rate_that_is_set_after_loading_is_not_reported(tmp_path):
    tune(tmp_path, 3)
    assert tune(tmp_path, 6, lr=0.001, sets_after_load=True)[0]["lr"] == 0.001
    assert tune(tmp_path, 9, lr=0.001)[0]["lr"] == 0.001
    assert warnings(tmp_path) == []


def test_the_last_step_of_a_sampler_is_saved_and_continues_exactly(tmp_path):
    ranks.run(tmp_path, 2, "train", total=6)
    assert steps_in(tmp_path / "checkpoints") == [4, 6]
    unbroken = ranks.run(tmp_path / "unbroken", 2, "train", total=8)[0].result
    assert ranks.run(tmp_path, 2, "train", total=8)[0].result == unbroken | {"began": 7}


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (1, {"end": ["done", "average"], "background": True}),
        (2, {"end": ["done on 0", "barrier"]}),
        (2, {"end": ["leave"]}),
        (2, {"end": ["average", "done"], "reports": True}),
    ],
    ids=["at the exit", "at done", "done on one rank", "without the group", "by its total"],
)
def test_the_last_step_of_a_loop_that_only_counts_is_saved(tmp_path, size, options):
    _, ended = tune(tmp_path, 4, size, **options)
    began, _ = tune(tmp_path, 4, size)
    assert (began["step"], began["weights"], began["draw"]) == (5, ended["weights"], ended["draw"])
    assert warnings(tmp_path) == []


@pytest.mark.parametrize("change", ["average", "note"])
def test_a_state_that_was_changed_after_the_loop_is_saved_only_when_asked(tmp_path, change):
    tune(tmp_path, 4, end=[change, "done"])
    assert steps_in(tmp_path / "output/checkpoints") == [3]
    assert "The last step, 4, was not saved, because the script has changed" in warnings(tmp_path)[0]
    _, ended = tune(tmp_path, 4, end=[change, "save"], reports=True)
    began, _ = tune(tmp_path, 4)
    assert (began["weights"] == ended["weights"], began["notes"]["steps"]) == (
        (True, -1) if change == "note" else (False, 4)
    )


def test_one_rank_does_not_try_to_save_a_sharded_model(tmp_path):
    ranks.run(tmp_path, 2, "count_sharded", env=in_job(tmp_path))
    assert "because that needs all ranks" in warnings(tmp_path)[0]


@pytest.mark.parametrize("reports", [False, True])
def test_with_saving_disabled_not_even_the_last_step_is_saved(tmp_path, reports):
    tune(tmp_path, 4, env=in_job(tmp_path, UPHILL_SAVE_RECOVER_STATE=0), end=["done"], reports=reports)
    assert steps_in(tmp_path / "output/checkpoints") == []


@pytest.mark.parametrize(("end", "steps"), [("", [2]), ("1 / 0", [])], ids=["ends", "fails"])
def test_a_plain_script_saves_at_its_exit_unless_it_fails(setup, end, steps):
    script = f"""
        import torch
        from sisyphus import training

        def main():
            training.init()
            checkpoints = training.Checkpoints({{"model": torch.nn.Linear(1, 1)}}, folder="saved")
            for step in (1, 2):
                checkpoints.after_step(step)

        main()
        {end}
    """
    (setup / "saved").mkdir()
    ended = subprocess.run([sys.executable, setup.write("train.py", script)], cwd=setup.path, check=False)
    assert (ended.returncode, steps_in(setup / "saved")) == (int(bool(end)), steps)
