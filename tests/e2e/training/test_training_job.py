"""TrainingJob as it runs: ranks, their variables and logs, and whose failure is shown."""

import json
import os
import signal
import sys

import pytest
from support.harness import is_alive, wait_until

IMPORTS = """
from sisyphus import tk
from sisyphus.delayed_ops import DelayedFormat
from sisyphus.jobs import TrainingJob, Unhashed
"""

# What every script starts with. tell() leaves what a rank saw in the job's output.
SCRIPT_HEADER = """
import json, os, signal, subprocess, sys, time
RANK = int(os.environ["RANK"])
OUT = os.path.join(os.environ["UPHILL_CHECKPOINT_DIR"], "..", "out")

def tell(name=RANK, **more):
    with open(f"{OUT}/.{name}", "w") as file:
        json.dump({**os.environ, "argv": sys.argv[1:], "python": sys.executable, "pid": os.getpid(), **more}, file)
    os.rename(f"{OUT}/.{name}", f"{OUT}/{name}.json")

def wait_for(name):
    while not os.path.exists(f"{OUT}/{name}.json"):
        time.sleep(0.01)
"""


def prepare(setup, job, script="tell()", name="train.py", then=""):
    file = setup.write(name, script)
    file.write_text(SCRIPT_HEADER + file.read_text())
    setup.write(
        "config.py", f"{IMPORTS}\ndef py():\n    job = {job}\n    {then}\n    tk.register_output('out', job.out_dir)"
    )


def told(setup, name):
    (file,) = wait_until(lambda: list(setup.path.glob(f"work/sisyphus/jobs/*/output/out/{name}.json")))
    return json.loads(file.read_text())


def log(setup, rank):
    return (setup.job("TrainingJob") / f"log.run.1.rank{rank}").read_text()


def with_cpus(setup, cpus, more=""):
    setup.settings(
        f"def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine({cpus}, {more})"
    )


def test_each_rank_gets_the_variables_of_torchrun_and_a_log_of_its_own(setup):
    with_cpus(setup, 14, "gpus=4")
    env = {"NOTE": 'a "$b"', "N": 1}
    job = f"TrainingJob('train.py', nodes=2, procs_per_node=2, rqmt=dict(cpu=7, gpu=2), env={env})"
    prepare(setup, job, "print('out of', RANK); print('err of', RANK, file=sys.stderr); tell()")
    setup.manager()
    folder, ranks = setup.job("TrainingJob"), [told(setup, rank) for rank in range(4)]
    same = {key: ranks[0][key] for key in ("MASTER_PORT", "UPHILL_RUN_ID", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    same |= {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    same |= {"TORCHELASTIC_RUN_ID": same["UPHILL_RUN_ID"], "OMP_NUM_THREADS": "3", "NOTE": 'a "$b"', "N": "1"}
    same |= {"UPHILL_RESTART_COUNT": "0", "UPHILL_RESUME": "0", "UPHILL_SAVE_RECOVER_STATE": "1"}
    same |= {"UPHILL_CHECKPOINT_DIR": str(folder / "output/checkpoints"), "python": sys.executable}
    for rank, seen in enumerate(ranks):
        node, local = map(str, divmod(rank, 2))
        own = {"RANK": str(rank), "LOCAL_RANK": local, "GROUP_RANK": node, "NODE_RANK": node}
        assert seen.items() >= (same | own).items()
        assert log(setup, rank).endswith(f"\nout of {rank}\nerr of {rank}\n")
    gpus = [seen["CUDA_VISIBLE_DEVICES"] for seen in ranks]
    assert gpus in (["0,1", "0,1", "2,3", "2,3"], ["2,3", "2,3", "0,1", "0,1"])
    assert (setup / "output/out").resolve() == folder / "output/out"


@pytest.mark.parametrize("source", ["engine", "set_env", "env"])
def test_a_users_thread_count_and_interface_win(setup, source):
    chosen = {"OMP_NUM_THREADS": "5", "GLOO_SOCKET_IFNAME": "ib7"}
    with_cpus(setup, 2, f"env={chosen}" if source == "engine" else "")
    then = f"[job.set_env(*item) for item in {chosen}.items()]" if source == "set_env" else ""
    prepare(setup, f"TrainingJob('train.py', env={chosen if source == 'env' else None})", then=then)
    setup.manager()
    assert told(setup, 0).items() >= (chosen | {"MKL_NUM_THREADS": "5"}).items()  # torch lets MKL's outrank OMP's


def test_placeholders_paths_and_odd_text_reach_the_script_as_single_arguments(setup):
    arguments = """[
        TrainingJob.OUT_DIR, TrainingJob.OUT_DIR + "/tb", TrainingJob.LAST_CHECKPOINT,
        DelayedFormat("{}x{n:02d}", TrainingJob.NODES, n=TrainingJob.PROCS_PER_NODE),
        tk.Path("my data"), "$HOME; 'é' *", 0.1, Unhashed("--workers", 8), DelayedFormat("--port={}", Unhashed(80)),
    ]"""
    setup.write("my data")
    prepare(setup, f"TrainingJob('train.py', {arguments}, nodes=2, env={{'LOGS': TrainingJob.OUT_DIR + '/logs'}})")
    setup.manager()
    out, seen = str(setup.job("TrainingJob") / "output/out"), told(setup, 1)
    plain = [str(setup / "my data"), "$HOME; 'é' *", "0.1", "--workers", "8", "--port=80"]
    assert (seen["argv"], seen["LOGS"]) == ([out, f"{out}/tb", "", "2x01", *plain], f"{out}/logs")
    assert "TrainingJob.OUT_DIR" in (setup.job("TrainingJob") / "info").read_text()


def test_outputs_of_other_jobs_are_awaited_wherever_they_appear(setup):
    setup.recipe("""
        class Make(Job):
            def __init__(self, text):
                self.text = text
                self.out = self.output_var("value")
            def tasks(self):
                yield Task("run")
            def run(self):
                self.out.set(self.text)
    """)
    arguments = "[make('a'), Unhashed(make('b')), DelayedFormat('-{}', make('c'))]"
    prepare(setup, f"TrainingJob('train.py', {arguments}, env=dict(D=make('d')))")
    setup.write(
        "config.py", "from lab import Make\nmake = lambda text: Make(text).out" + (setup / "config.py").read_text()
    )
    setup.manager()
    assert (told(setup, 0)["argv"], told(setup, 0)["D"]) == (["a", "b", "-c"], "d")


@pytest.mark.parametrize("module", ["models.train", "recipe.models.train"])
def test_a_module_is_found_among_the_recipes(setup, module):
    prepare(
        setup, f"TrainingJob(module={module!r}, args=['-x'])", "from . import layers; tell()", "recipe/models/train.py"
    )
    setup.write("recipe/models/layers.py")
    setup.manager()
    assert told(setup, 0)["argv"] == ["-x"]


@pytest.mark.parametrize("python", ["tk.Path('env/python')", "'env/python'", "'its-python'"])
def test_another_python_is_named_by_path_or_found_on_the_path(setup, python):
    for name in ("env/python", "env/its-python"):
        setup.write(name, f'#!/bin/sh\nOTHER=yes exec "{sys.executable}" "$@"\n').chmod(0o755)
    prepare(setup, f"TrainingJob('train.py', python={python}, env={{'PATH': '{setup / 'env'}'}})")
    setup.manager()
    assert told(setup, 0)["OTHER"] == "yes"


def test_a_missing_python_is_named(setup):
    prepare(setup, "TrainingJob('train.py', python='/no/such/python')")
    assert "/no/such/python: No such file or directory" in setup.manager(status=1)


def test_a_missing_script_is_named_before_anything_starts(setup):
    prepare(setup, "TrainingJob('typo.py')")
    assert f"{setup / 'typo.py'} does not exist" in setup.manager(status=1)
    assert setup.jobs("TrainingJob") == []


def test_an_interrupted_training_restarts_from_its_newest_checkpoint_under_the_same_run_id(setup):
    script = """
        restarts = os.environ["UPHILL_RESTART_COUNT"]
        tell(f"{restarts}-{RANK}")
        if restarts == "0" and RANK == 1:
            wait_for("0-0")
            for name in ("step-9", "step-10", "step-11.partial"):
                os.mkdir(os.environ["UPHILL_CHECKPOINT_DIR"] + "/" + name)
            os.killpg(0, signal.SIGINT)
        if restarts == "0":
            wait_for("never")
    """
    prepare(setup, "TrainingJob('train.py', [TrainingJob.LAST_CHECKPOINT], nodes=2)", script)
    setup.manager()
    before, after = told(setup, "0-0"), told(setup, "1-1")
    assert (after["UPHILL_RESUME"], after["UPHILL_RUN_ID"]) == ("1", before["UPHILL_RUN_ID"])
    assert (before["argv"], after["argv"]) == ([""], [f"{after['UPHILL_CHECKPOINT_DIR']}/step-10"])
    assert not list(setup.job("TrainingJob").glob("error.*"))


def test_when_one_rank_fails_all_stop_with_their_children_and_the_failure_is_final(setup):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tell(loader=subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
        for name in range(4) if RANK == 3 else ["never"]:
            wait_for(name)
        print("loss is nan")
        sys.exit(3)
    """
    setup.settings("STOP_GRACE_PERIOD = 0.2")
    prepare(setup, "TrainingJob('train.py', nodes=2, procs_per_node=2, rqmt={'cpu': 1})", script)
    output = setup.manager(status=1)
    assert f"rank 3 on node 1 ({os.uname().nodename}) exited with status 3" in output
    assert "| loss is nan" in output
    assert not any(is_alive(told(setup, rank)[key]) for rank in range(4) for key in ("pid", "loader"))
    assert "attempt 2" not in log(setup, 0)


def test_a_killed_rank_is_an_interruption_that_raises_the_memory(setup):
    prepare(
        setup, "TrainingJob('train.py', nodes=2)", "tell()\nif os.environ['UPHILL_RESUME'] == '0': wait_for('never')"
    )
    manager = setup.start_manager()
    os.kill(told(setup, 1)["pid"], signal.SIGKILL)
    manager.wait()
    assert "'mem': 2.0" in (setup.job("TrainingJob") / "submit_log.run").read_text().splitlines()[-1]


def test_a_broken_connection_is_shown_when_no_rank_has_a_better_reason(setup):
    prepare(setup, "TrainingJob('train.py', procs_per_node=2)", "if RANK: sys.exit('Connection reset by peer')")
    assert "rank 1 exited with status 1" in setup.manager(status=1)


def test_of_two_ranks_on_one_node_the_one_with_the_real_cause_is_shown(setup):
    script = """
        import psutil
        tell()
        if RANK == 0:
            sys.exit("Connection closed by peer")
        wait_for(0)
        while psutil.pid_exists(json.load(open(f"{OUT}/0.json"))["pid"]):
            time.sleep(0.01)
        sys.exit("the real cause")
    """
    prepare(setup, "TrainingJob('train.py', procs_per_node=2)", script)
    assert "| the real cause" in setup.manager(status=1)


def test_the_first_failure_is_shown_although_another_rank_exits_before_it_from_a_collective(setup):
    script = """
        import psutil, torch, torch.distributed as dist
        tell()
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print("ranks:", int(total))
        if RANK == 0:
            try:
                dist.all_reduce(total)
            except RuntimeError:
                import traceback
                traceback.print_exc()
                os._exit(1)
        dist.destroy_process_group()
        with open(f"{OUT}/0.json") as file:
            other = json.load(file)["pid"]
        while psutil.pid_exists(other):
            time.sleep(0.01)
        print("ValueError: the real cause")
        os._exit(1)
    """
    prepare(setup, "TrainingJob('train.py', nodes=2)", script)
    output = setup.manager(status=1)
    assert "| ValueError: the real cause" in output
    assert "ranks: 2" in log(setup, 0)
    assert "RuntimeError" in log(setup, 0)
    assert "RuntimeError" not in output


def test_a_script_hashed_by_content_reruns_when_edited_but_not_when_moved(setup):
    prepare(setup, "TrainingJob(tk.hashed_file('train.py'))")
    setup.manager()
    prepare(setup, "TrainingJob(tk.hashed_file('moved/train.py'))", name="moved/train.py")
    setup.manager()
    assert len(setup.jobs("TrainingJob")) == 1
    prepare(setup, "TrainingJob(tk.hashed_file('train.py'))", "tell(edited=True)")
    setup.manager()
    assert len(setup.jobs("TrainingJob")) == 2
    assert json.loads((setup / "output/out/0.json").read_text())["edited"]


def test_a_script_edited_after_it_was_hashed_does_not_run_under_the_old_id(setup):
    prepare(setup, "TrainingJob(tk.hashed_file('train.py'))", then="open('train.py', 'a').write('# edited')")
    assert "was edited after the config was loaded" in setup.manager(status=1)
    assert not list(setup.path.glob("work/**/0.json"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("env={'SEED': 1}", "env={'SEED': 2}"),
        ("[Unhashed('--seed', 1)]", "[Unhashed('--seed', 2)]"),
        ("[Unhashed('--seed', 1)]", "[]"),
        ("[DelayedFormat('-s{}', Unhashed(1))]", "[DelayedFormat('-s{}', Unhashed(2))]"),
        ("[Unhashed(TrainingJob.OUT_DIR + '/a')]", "[Unhashed(TrainingJob.OUT_DIR + '/b')]"),
    ],
)
def test_a_sweep_that_would_collapse_is_an_error_that_names_both_lines(setup, first, second):
    prepare(setup, f"TrainingJob('train.py', {first})", then=f"TrainingJob('train.py', {second})")
    assert "config.py:8 and config.py:7 construct the same job" in setup.manager(status=1)
