"""A gang without torch, whose one script a test writes for all groups, and what a gang does on every engine."""

import re
import shutil
import textwrap

import pytest

from support import training_lab
from support.harness import ROOT, wait_until
from support.training_lab import told

CONFIG = """
from sisyphus import tk
from sisyphus.jobs import GangJob, Recovery, WorkerGroup

def group(count=1, cpu=0.2, **more):
    return WorkerGroup([GangJob.PYTHON, tk.Path("gang.py"), GangJob.OUT_DIR], count, cpu, **more)

def py():
    job = GangJob({arguments})
    tk.register_output("out", job.out_dir)
"""

HEADER = """
GROUP = os.environ["UPHILL_GROUP"]
ME = f"{GROUP}{RANK}"

def meet(*workers):
    \"""Each tells what it sees as RUN.ME. The controller waits for the others.\"""
    tell(f"{RUN}.{ME}", node=runtime.node_rank())
    for worker in workers if GROUP == "controller" else ():
        wait_for(f"{RUN}.{worker}")
"""

KILL_AT_STEP_15 = """None):
            if (step, index, os.environ["UPHILL_RESTART_COUNT"]) == (15, 1, "0"):
                os.kill(os.getpid(), 9)
"""


def prepare(setup, arguments, script):
    setup.write("gang.py", training_lab.HEADER + HEADER + textwrap.dedent(script))
    setup.write("config.py", CONFIG.format(arguments=arguments))


def log(setup, suffix=""):
    return (setup.job("GangJob") / f"log.run.1{suffix}").read_text()


class GangContract:
    """A subclass supplies the fixture `site`, with two nodes of two GPUs."""

    hosts = 2

    def test_groups_get_their_own_gpus_and_ports_and_reach_each_other(self, site):
        script = """
        if RANK == 0:  # as torch's store does
            server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
            runtime.names.set(f"{GROUP} listens", None)
        runtime.names.wait(f"{GROUP} listens")
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        own = socket.create_server((os.environ["UPHILL_ADDRESS"], 0))
        runtime.names.set(ME, own.getsockname())
        for other in ("controller0", "a0", "a1", "b0"):
            socket.create_connection(tuple(runtime.names.wait(other)))
        meet("a0", "a1", "b0")
        GROUP == "controller" or forever()
        """
        groups = "{'a': group(2, gpu=1, env={'ONLY_A': 1}), 'b': group(gpu=1)}"
        prepare(site, f"group(), {groups}, 'empty_first', nodes=2", script)
        site.manager()
        seen = controller, a0, a1, b0 = [told(site, f"0.{name}") for name in ("controller0", "a0", "a1", "b0")]
        assert [(one["UPHILL_GROUP_INDEX"], one["UPHILL_GROUP_SIZE"]) for one in seen] == [
            ("0", "1"),
            ("0", "2"),
            ("1", "2"),
            ("0", "1"),
        ]
        assert (controller["node"], a0["node"], a1["node"]) == (0, 0, 1)
        assert len({one["host"] for one in seen}) == self.hosts
        assert controller["CUDA_VISIBLE_DEVICES"] == ""
        gpus = {(one["host"], int(one["CUDA_VISIBLE_DEVICES"])) for one in (a0, a1, b0)}
        assert len(gpus) == 3
        assert (a0["MASTER_ADDR"], a0["MASTER_PORT"]) == (a1["MASTER_ADDR"], a1["MASTER_PORT"])
        assert len({(one["MASTER_ADDR"], one["MASTER_PORT"]) for one in seen}) == 3
        assert ["ONLY_A" in one for one in seen] == [False, True, True, False]
        assert controller["argv"] == [str(site.job("GangJob") / "output/out")]
        assert "a.1 on node 1" in log(site, ".a.1")
        wait_until(lambda: not site.processes())

    @pytest.mark.timeout(900)
    def test_the_actor_learner_recipe_learns_although_a_generator_is_killed(self, site):
        shutil.copytree(ROOT / "recipes/actor_learner", site / "recipes/actor_learner")
        generator = site / "recipes/actor_learner/scripts/generator.py"
        generator.write_text(generator.read_text().replace("None):\n", KILL_AT_STEP_15))
        site.settings('IMPORT_PATHS = ["config", "recipes"]')
        site.start_manager("recipes/actor_learner/config.py").wait(timeout_s=800)

        report = (site / "output/actor_learner/report.txt").read_text()
        learnt, random = map(float, re.findall(r"policy: ([\d.]+)", report))
        assert learnt > 150 and 15 < random < 30
        assert re.search(r"generator.1 on node 1 \S+ was killed.* in the same allocation", log(site))
        assert re.search(r"Continuing from \S+/step-10", log(site, ".learner.0"))
        rewards = re.findall(r"^step (\d+)/40: reward (.*)", log(site, ".controller"), re.MULTILINE)
        assert [int(step) for step, _ in rewards] == [*range(1, 15), *range(11, 41)]
        assert rewards[10:14] == rewards[14:18]
        hosts = {re.search(r"on node \d \((\S+)\)", log(site, f".learner.{rank}"))[1] for rank in (0, 1)}
        assert (len(hosts), len(site.submissions("GangJob"))) == (self.hosts, 1)
        wait_until(lambda: not site.processes())
