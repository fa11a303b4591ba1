"""sisyphus.training on real ranks, without a manager. The scripts are in rank_scenarios.py."""

import os
import shutil
import signal
import sys

import pytest
from support import ranks
from support.harness import DATA, ROOT

from sisyphus.checkpoints import kept_copies
from sisyphus.jobs import Parallel
from sisyphus.model.parallel import resolved, to_variable
from sisyphus.training import read_metrics

STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return ranks.run(tmp_path_factory.mktemp("unbroken"), 2, "train")[0].result


def steps_in(folder):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(folder))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


def test_each_epoch_has_its_own_order_and_repeats_no_sample(unbroken):
    seen = unbroken["seen"]
    assert list(seen)[4:6] == [(1, 5, 5, True), (2, 1, 6, False)]
    epochs = [[one for step, ids in seen.items() if step[0] == epoch for one in ids] for epoch in (1, 2, 3, 4)]
    assert [len(set(ids)) for ids in epochs] == [60] * 4
    assert epochs[0] != epochs[1]
    assert unbroken["evaluated"] == [10, 20]


@pytest.mark.parametrize("step", [7, 10], ids=["in an epoch", "at its end"])
def test_a_resumed_run_has_the_same_data_and_weights(tmp_path, unbroken, step):
    ranks.run(tmp_path, 2, "train", stop_at={0: step}, status=STOPPED)
    assert ranks.run(tmp_path, 2, "train")[0].result == unbroken | {"began": step + 1}


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=["USR1", "TERM"])
def test_ranks_and_loaders_signalled_in_different_backward_passes_stop_after_one_step(tmp_path, unbroken, number):
    stopped = ranks.run(tmp_path, 2, "train", stop_at={1: 6, 0: 7}, by=number, workers=1, status=STOPPED)
    assert "Stopping after step 6" in stopped[0].log
    assert steps_in(tmp_path / "checkpoints") == [4, 6]
    assert ranks.run(tmp_path, 2, "train", workers=1)[0].result == unbroken | {"began": 7}


@pytest.mark.parametrize("lag", [None, 2], ids=["plain", "in the background"])
def test_a_kill_in_mid_save_and_an_emptied_shard_are_skipped_and_reported(tmp_path, unbroken, lag):
    env = {"UPHILL_CHECKPOINT_DIR": tmp_path / "output/checkpoints"}
    folder = env["UPHILL_CHECKPOINT_DIR"]
    folder.mkdir(parents=True)
    assert ranks.run(tmp_path, 2, "train", env=env, die_saving=12, lag=lag, status=None)[1].status == -signal.SIGKILL
    assert (folder / "step-12/model/.metadata").exists()
    (folder / "step-8/optimizer/__0_0.distcp").write_bytes(b"")

    first, _ = ranks.run(tmp_path, 2, "train", env=env, lag=lag)
    assert first.result == unbroken | {"began": 5}
    assert "step-12: its save did not finish" in first.log
    assert "step-8: optimizer/__0_0.distcp has 0 bytes" in first.log
    assert steps_in(folder) == [16, 20]
    assert list(read_metrics(tmp_path / "output/metrics.jsonl")["loss"]) == list(range(1, 21))


def test_a_background_save_holds_the_state_of_its_own_step_and_a_stop_waits_for_it(tmp_path, unbroken):
    """The loader forks its worker for step 6 while the save of step 4 is under way."""
    stopped = ranks.run(tmp_path, 2, "train", lag=3, stop_at={1: 6}, workers=1, status=STOPPED)
    assert stopped[0].log.index("step-6.") < stopped[0].log.index("Stopping after step 6")
    for step in (4, 6):
        env = {"UPHILL_INIT_FROM": tmp_path / f"checkpoints/step-{step}"}
        assert ranks.run(tmp_path / str(step), 2, "train", env=env, lag=3)[0].result == unbroken | {"began": step + 1}


def test_three_ranks_resume_bit_for_bit_with_skipped_samples(tmp_path):
    whole = ranks.run(tmp_path / "whole", 3, "train", skip_at=2, workers=1)[0].result
    assert min(one for step, ids in whole["seen"].items() if step[2] > 2 for one in ids) == 6
    ranks.run(tmp_path, 3, "train", skip_at=2, stop_at={2: 3}, status=STOPPED)
    assert ranks.run(tmp_path, 3, "train", skip_at=2)[0].result == whole | {"began": 4}


def test_init_from_continues_at_another_world_size_and_writes_nothing_there(tmp_path, unbroken):
    ranks.run(tmp_path / "old", 2, "train", total=8)
    before = snapshot(tmp_path / "old/checkpoints")
    env = {"UPHILL_INIT_FROM": tmp_path / "old/checkpoints/step-8"}
    assert ranks.run(tmp_path / "new", 3, "train", env=env, total=12)[0].result["began"] == 9
    result = ranks.run(tmp_path / "new", 1, "train", env=env)[0].result
    assert (result["began"], result["seen"]) == (13, unbroken["seen"])
    assert snapshot(tmp_path / "old/checkpoints") == before


def test_a_sharded_model_and_its_optimizer_load_at_other_world_sizes(tmp_path):
    saved = ranks.run(tmp_path, 2, "train_sharded", total=3)[0].result
    assert ranks.run(tmp_path, 3, "train_sharded", total=3, timeout=300)[2].result == saved
    assert ranks.run(tmp_path, 1, "evaluate_sharded", path="checkpoints/step-3")[0].result == (3, saved[0])
    ranks.run(tmp_path, 2, "train_sharded", total=5, background=True)
    resumed = ranks.run(tmp_path, 2, "train_sharded", total=6)[0].result
    assert resumed == ranks.run(tmp_path / "unbroken", 2, "train_sharded", total=6)[0].result


@pytest.mark.parametrize("background", [False, True], ids=["plain", "in the background"])
def test_pipeline_stages_keep_their_own_weights_under_one_name(tmp_path, background):
    saved = [rank.result for rank in ranks.run(tmp_path, 2, "stages", seed=0, background=background)]
    assert saved[0] != saved[1]
    assert [rank.result for rank in ranks.run(tmp_path, 2, "stages", seed=10)] == saved


def test_pruning_keeps_the_newest_the_pinned_the_permanent_and_what_is_not_ours(tmp_path):
    folder = tmp_path / "output/checkpoints"
    (folder / "step-0").mkdir(parents=True)
    kept_copies.pin(str(tmp_path), "evaluation", 2)
    env = {"UPHILL_CHECKPOINT_DIR": folder}
    ranks.run(tmp_path, 1, "save_steps", env=env, steps=range(1, 8), permanent=[4])
    assert steps_in(folder) == [0, 2, 4, 6, 7]
    kept_copies.unpin(str(tmp_path), "evaluation")
    ranks.run(tmp_path, 1, "save_steps", env=env, steps=[8], keep=1)
    assert steps_in(folder) == [0, 4, 8]


def test_told_not_to_resume_or_save_it_starts_afresh_and_loses_nothing(tmp_path):
    ranks.run(tmp_path, 1, "train", total=4)
    env = {"UPHILL_RESUME": 0, "UPHILL_SAVE_RECOVER_STATE": 0}
    assert ranks.run(tmp_path, 1, "train", env=env, total=8)[0].result["began"] == 1
    assert (steps_in(tmp_path / "checkpoints"), steps_in(tmp_path / "checkpoints.aside.0001")) == ([], [4])


def test_timers_follow_the_first_ranks_clock_across_a_restart(tmp_path):
    assert [rank.result for rank in ranks.run(tmp_path, 2, "ask_a_clock", seconds_by_step=[40, 40, 40])] == [[2], [2]]
    assert [rank.result for rank in ranks.run(tmp_path, 2, "ask_a_clock", seconds_by_step=[10, 10, 10])] == [[5], [5]]
    assert steps_in(tmp_path / "checkpoints") == [3, 6]  # by the clock, and the last


def test_the_jobs_sizes_outrank_the_scripts_and_a_model_group_shares_its_samples(tmp_path):
    env = {"UPHILL_PARALLEL": to_variable(resolved(Parallel(model=2, backends={"model": "cpu:gloo"}), 4, 2, None))}
    results = [rank.result for rank in ranks.run(tmp_path, 4, "groups", env=env, parallel=Parallel(pipe=4))]
    assert [(one["model"], one["data"], one["pipe"]) for one in results[1:3]] == [
        ([0, 1], [1, 3], [1]),
        ([2, 3], [0, 2], [2]),
    ]
    assert [one["share"] for one in results] == [[0, 2], [0, 2], [1, 3], [1, 3]]
    assert results[0]["backends"] == {"pipe": "gloo", "data": "gloo", "model": "cpu:gloo"}


def test_alone_or_in_a_batch_script_it_is_one_process(tmp_path):
    batch_script = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_JOB_ID": 9}
    for env in ({}, batch_script):
        assert ranks.run(tmp_path, 1, "groups", env=lambda _, env=env: env)[0].result["place"] == (0, 1, 0)


def test_a_rank_without_a_master_says_what_to_set(tmp_path):
    (rank,) = ranks.run(tmp_path, 1, "groups", env=lambda _: {"RANK": 1, "WORLD_SIZE": 2}, status=1)
    assert "Set MASTER_ADDR and MASTER_PORT" in rank.log


@pytest.mark.slow
def test_under_plain_torchrun_it_ends_with_the_same_weights(setup, unbroken):
    setup.write(
        "train.py", "from support import rank_scenarios\nopen('result', 'a').write(f'{rank_scenarios.train()}\\n')"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    setup.sis("--nproc-per-node=2", "train.py", command=torchrun, env=env)
    assert str(unbroken) in (setup / "result").read_text().splitlines()


def test_mistakes_are_explained(tmp_path):
    said = ranks.run(tmp_path, 1, "complaints")[0].result
    wanted = {
        "forgotten sampler": "at step 1, but load() restored the state after step 1",
        "another role": "has no role critic, only model",
        "another shape": "step-1/model could not be loaded, on rank 0: Size mismatch",
        "no state": "The role best is a float",
        "no timer": "Timer(steps=1000)",
        "no truth": "got 'no' as background",
        "no checkpoint": "step-7 is missing",
        "little data": "cannot fill a batch of 4 from 3 samples",
        "another order": "DataLoader(batch_sampler=sampler)",
        "no number": "not one number",
        "full disk": "step-2/model could not be saved",
    }
    assert {name: text if text in said.get(name, "") else said.get(name) for name, text in wanted.items()} == wanted


def test_a_checkpoint_of_the_first_release_still_loads(tmp_path):
    """Fix the code, never the fixture. The values are those of a run that was not interrupted."""
    shutil.copytree(DATA / "checkpoint-1", tmp_path / "checkpoints")
    assert ranks.run(tmp_path, 1, "load_fixture")[0].result == {
        "step": (1, 3, 3, False),
        "weight": [[0.453125, 0.453125]],
        "notes": {1: [5, 1], 2: [3, 6], 3: [9, 8]},
        "draws": [8805, 62501, 5192],
    }


def test_reporting_needs_no_torch(setup):
    code = "import sys\nfrom sisyphus import training\ntraining.log_metrics(1, a=2)\ntraining.done()\n"
    assert setup.python(code + "print('torch' in sys.modules)") == "False\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_continues_another_with_more_steps_and_ranks_and_its_own_groups(setup):
    script = """
        import sys
        from sisyphus import training

        world, seen = training.init(), {}
        sampler = training.Sampler(20, 2, shuffle=False)
        checkpoints = training.Checkpoints({"seen": seen}, sampler=sampler, every=training.Timer(steps=2))
        checkpoints.load()
        for step, indices in sampler.steps(total=int(sys.argv[1])):
            seen[step.global_step] = (world.size, indices)
            checkpoints.after_step(step)
        print("seen:", seen)
        training.done()
    """
    setup.write("train.py", script)
    config = """
        from sisyphus.jobs import Parallel, Recovery, TrainingJob
        old = TrainingJob("train.py", [2])
        new = TrainingJob(
            "train.py", [3], procs_per_node=2, init_from=old.last_checkpoint, parallel=Parallel(model=2),
            recover=Recovery(),
        )
        new.add_alias("new")
        tk.register_output("out", new.out_dir)
    """
    setup.config(config)
    setup.start_manager().wait(timeout_s=500)
    assert "seen: {1: (1, [0, 1]), 2: (1, [2, 3]), 3: (2, [4, 5])}" in (setup / "alias/new/log.run.1.rank1").read_text()
