"""On random graphs in random states, the index gives the answers of a fresh load."""

import json
import random
import shutil

import pytest
from support import sweep_lab
from support.harness import wait_until
from support.index_lab import ANNOUNCE, agreed, ask, from_index, noon  # noqa: F401

RECIPE = """
def has(flag):
    return os.path.exists(f"{gs.BASE_DIR}/{flag}")

class Plain(Job):
    def __init__(self, name, inputs, fails=False, rqmt=None):
        self.name, self.inputs, self.fails, self.rqmt = name, inputs, fails, rqmt
        self.out = self.output_path("out")
        self.unwritten = self.output_path("unwritten")
        self.count = self.output_var("count")

    def tasks(self):
        yield Task("run", resume="run", rqmt=self.rqmt)

    def run(self, *_):
        print(f"log of {self.name}")
        assert not self.fails
        self.count.set(2)
        write(self.out)

class Array(Plain):
    def tasks(self):
        yield Task("prepare", resume="run", mini_task=True)
        yield Task("run", args=[1, 2, 3], rqmt=self.rqmt)

    def prepare(self):
        pass

class Sized(Plain):
    def tasks(self):
        sizes = [one.get() for one in self.inputs if isinstance(one, tk.Variable)]
        yield Task("run", args=range(1 + sum(sizes)))

class Dynamic(Plain):
    def update(self):
        self.add_input(Plain(f"{self.name} more", []).add_alias(f"{self.name}-more").out)

class Releasing(Plain):
    def path_available(self, path):
        return has("released") or super().path_available(path)

class SelfJudging(Plain):
    def _sis_finished(self):
        return has("judged") or super()._sis_finished()
"""
CLASSES = ["Plain"] * 5 + ["Array", "Sized", "Dynamic", "Releasing", "SelfJudging"]
FLAGS = ["released", "judged", "late.txt", "ready"]


def random_config(rng, size):
    lines = [ANNOUNCE]
    for number in range(size):
        parts = ["out"] * 9 + ["count"] * 3 + ["unwritten"]
        inputs = [f"j{one}.{rng.choice(parts)}" for one in rng.sample(range(number), min(number, rng.randrange(3)))]
        outside = ["tk.Path('here.txt')", "tk.Path('late.txt')", "tk.Path('x', available=lambda _: has('ready'))"]
        inputs += rng.sample(outside, rng.random() < 0.2)
        rqmt = rng.choice([None] * 8 + [{"mem": "2G"}, {"cpu": 64}])
        call = f"{rng.choice(CLASSES)}('j{number}', [{', '.join(inputs)}], {rng.random() < 0.12}, {rqmt})"
        lines.append(f"j{number} = {call}")
        for chance, line in (
            (0.6, f"j{number}.add_alias('j{rng.choice([number] * 9 + [0])}')"),
            (0.06, f"j{number}.hold()"),
            (0.1, f"gs.ALIAS_AND_OUTPUT_SUBDIR = {rng.choice(['', 'sub'])!r}"),
            (0.05, f"tk.register_report('report{number}', {{'count': j{number}.count}})"),
            (0.5 + (number >= size - 3), f"tk.register_output('out{number}', j{number}.out)"),
        ):
            if rng.random() < chance:
                lines.append(line)
    lines.append("for n in range(int(os.environ.get('NEW', 0))): tk.register_output(f'new/{n}', Plain(n, []).out)")
    return "\n".join(lines)


def disturb(rng, setup):
    folders = sorted((setup / "work/lab").glob("*"))
    for folder in rng.sample(folders, min(2, len(folders))):
        match rng.randrange(4):
            case 0:
                shutil.rmtree(folder)
            case 1:
                (folder / "finished").unlink(missing_ok=True)
            case 2:
                (folder / "hold").touch()
            case 3:
                (folder / "output/out").unlink(missing_ok=True)
    setup.write(rng.choice([*FLAGS, "here.txt", "here.txt"]), str(rng.random()))


def questions(rng, jobs):
    def name():
        return rng.choice([job for job in jobs if not job["outputs"] or "new/" not in job["outputs"][0]])["id"]

    others = [["status", "--all"], ["graph", "--max-nodes", "12"], ["graph", "--json", name()], ["report", "--json"]]
    others += [["table", "--json", "Plain|Sized"], ["logs", name().rpartition(".")[2]], ["why", "j"], ["why", "j0"]]
    others.append(["find", "--json", "j1|out"])
    return [["status"], ["why", "--json", name()], *rng.sample(others, 2)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_answers_from_the_index_equal_those_of_a_fresh_load(setup, seed):
    rng = random.Random(seed)
    setup.recipe(RECIPE)
    setup.config(random_config(rng, 16))
    setup.write("here.txt", "text")
    setup.manager(status=None)
    setup.env["NEW"] = "25"  # more than `sis status` lists
    answers = []
    for _ in range(2):
        jobs = json.loads(agreed(setup, "status", "--json").out)["jobs"]
        found = json.loads(ask(setup, "find", "--json", ".").out)["jobs"]
        asked_one_by_one = {job["id"]: job["state"] for job in found}
        assert {job["id"]: job["state"] for job in jobs}.items() <= asked_one_by_one.items()
        answers += [agreed(setup, *question) for question in questions(rng, jobs)]
        disturb(rng, setup)
        answers.append(agreed(setup, "status"))
    assert sum(not answer.has_loaded for answer in answers) >= len(answers) / 2


@pytest.mark.slow
def test_the_index_follows_a_sweep_and_the_evaluation_of_checkpoints(setup):
    setup.recipe(RECIPE)
    more = f"""
        {ANNOUNCE.strip()}
        from lab import Plain
        scores = runs["a"].on_checkpoint(lambda step, path: Plain(step, [path]).count, name="dev")
        tk.register_output("best", SelectBestJob(scores).out_step)
        tk.register_output("early", Plain("early", [runs["b"].checkpoint(2)]).out)
    """
    sweep_lab.prepare(setup, {"a": "1", "b": "2", "c": "3"}, '"loss", rungs=[3]', more=more)
    (setup / "work").mkdir()

    def check(*questions):
        agreed(setup, "status")
        for question in questions:
            assert not (answer := agreed(setup, *question)).has_loaded, answer.debug

    check(["status", "--json"], ["why", "--json", "best"], ["graph"])
    setup.write("wait.a.4")
    manager = setup.start_manager()
    wait_until(lambda: "a 4" in setup.runs() and any(setup.path.glob("work/lab/*/finished")))
    wait_until(lambda: not (answer := ask(setup, "status")).has_loaded and "running  a" in answer.out)
    (setup / "wait.a.4").unlink()
    manager.wait()
    table = ["table", "--json", "--metric", "loss", "TrainingJob|Sweep|SelectBest"]
    check(["status", "--json"], ["why", "--json", "c"], table, ["report", "--json"])
    assert "paused" in from_index(setup, "status").out
