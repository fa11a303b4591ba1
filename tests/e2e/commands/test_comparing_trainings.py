"""`sis table` and `tk.table` with metrics, and what the views say of trainings that are paused, cut short or new."""

import csv
import io
import json
import math
import re
import statistics
import textwrap

import pytest
from support.harness import Setup, wait_until
from support.inspect_lab import RECIPE, data, jobs, stdout
from support.training_lab import HEADER, release, told
from support.web_lab import Client

from sisyphus.store import training_notes

SCRIPT = """
import argparse
from sisyphus.store import metrics_file, training_notes

parser = argparse.ArgumentParser()
for name, default in {"lr": 1.0, "seed": 0, "steps": 4, "batch": 1}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
options = parser.parse_args()
folder = os.path.dirname(os.path.dirname(CHECKPOINTS))
tell("last", first_step=STEP + 1)
for step in range(STEP + 1, options.steps + 1):
    loss = float("nan") if options.lr == 9 and step > 2 else options.lr * (1 + abs(step - 3)) + options.seed
    values = {"eval/loss": loss, "=a:b": step, "top:max": -float("inf"), "state": step}
    metrics_file.append(metrics_file.file_of(folder), step, values)
    runtime.report_progress(step, options.steps)
    save(step)
    if runtime.stop_requested():
        sys.exit()
"""

CONFIG = """
from recipe.lab import Step
from sisyphus import tk
from sisyphus.jobs import *

def train(name, *args, **more):
    job = TrainingJob("train.py", list(args), rqmt={"gpu": 1}, **more)
    job.add_alias(name)
    return job

def py():
"""
GPUS = "def engine():\n from sisyphus.engines import LocalEngine\n return LocalEngine(cpus=2, gpus=2)"


def prepare(setup, config, script=SCRIPT):
    setup.settings(GPUS)
    setup.recipe(RECIPE)
    setup.write("train.py", HEADER + textwrap.dedent(script))
    setup.write("config.py", CONFIG + textwrap.indent(textwrap.dedent(config), "    "))
    return setup


def folder_of(setup, name):
    return str((setup / f"alias/{name}").resolve())


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    config = """
    for lr, seed in [(0.5, 1), (0.5, 2), (9, 1), (10, 1), (10, 2)]:
        args = ["--lr", lr, "--seed", 1] if seed == 1 else [f"--lr={lr}", "--seed=2"]
        job = train(f"train/lr{lr}/seed{seed}", *args)
        evaluation = Step(f"eval/lr{lr}/seed{seed}", [job.checkpoint(3 if lr == 0.5 else 4)])
        tk.register_output(evaluation.name, evaluation.out)
        tk.register_output(f"model/{lr}/{seed}", job.out_dir)
    train("unused", "--lr", 7)
    """
    setup = prepare(Setup(tmp_path_factory.mktemp("grid") / "setup"), config)
    setup.manager()
    return setup


def test_a_row_has_the_latest_and_the_best_of_a_metric_as_typed(grid):
    typed = ["eval/loss", "eval/loss:min", "eval/loss:max", "=a:b", "=a:b:min", "top:max"]
    rows = data(grid, "table", "train/*", *(f"--metric={name}" for name in typed))["rows"]
    assert rows[0]["metrics"] == dict(zip(typed, [2, 1.5, 2.5, 4, 1, "-inf"], strict=True))
    assert rows[0]["metric_steps"] == dict(zip(typed, [4, 3, 1, 4, 1, 4], strict=True))
    assert [rows[2]["metrics"][name] for name in typed[:2]] == ["nan", 19]


def test_an_unknown_metric_or_column_is_an_error_that_lists_the_known(grid):
    assert "logged: =a:b, eval/loss, state, top:max." in grid.sis("table", "train/*", "--metric", "loss:min", status=1)
    assert "has: job, args[--lr], args[--seed], state" in grid.sis("table", "train/*", "--sort", "loss", status=1)
    assert "differ in: args[--lr], args[--seed]" in grid.sis("table", "train/*", "--mean-over", "run", status=1)


def test_nan_is_last_in_either_order_and_numbers_in_text_are_numbers(grid):
    def order(*flags):
        rows = data(grid, "table", "train/*", "--metric", "eval/loss", *flags)["rows"]
        return [re.sub("[a-z]+/|[a-z]", "", row["name"]) for row in rows]

    assert order("--sort", "eval/loss") == ["0.5/1", "0.5/2", "10/1", "10/2", "9/1"]
    assert order("--sort", "eval/loss", "--descending") == ["10/2", "10/1", "0.5/2", "0.5/1", "9/1"]
    assert order("--sort", "lr", "--descending") == ["10/1", "10/2", "9/1", "0.5/1", "0.5/2"]


def test_an_evaluation_shows_its_training_and_seeds_fold(grid):
    trainings = data(grid, "table", "train/*")["rows"]
    rows = data(grid, "table", "eval/*", "--metric", "eval/loss")["rows"]
    assert [(row["training"], row["training_gpu_hours"]) for row in rows] == [
        (row["id"], row["gpu_hours"]) for row in trainings
    ]
    assert rows[0]["gpu_hours"] == 0 < rows[0]["training_gpu_hours"]

    flags = "--metric", "eval/loss", "--mean-over", "seed"
    means = data(grid, "table", "train/*", *flags)["rows"]
    assert [(row["name"], row["metrics"]["eval/loss"], row["metric_spreads"]["eval/loss"]) for row in means] == [
        ("train/lr0.5/seed*", 2.5, {"std": statistics.stdev([2, 3]), "n": 2}),
        ("train/lr9/seed1", "nan", {"std": None, "n": 1}),
        ("train/lr10/seed*", 21.5, {"std": statistics.stdev([21, 22]), "n": 2}),
    ]
    assert means[0]["jobs"] == [row["id"] for row in trainings[:2]]
    assert means[0]["gpu_hours"] == trainings[0]["gpu_hours"] + trainings[1]["gpu_hours"]
    of_evaluations = data(grid, "table", "eval/*", *flags, "--mean-over", "name")["rows"]
    assert [row["metrics"] for row in of_evaluations] == [row["metrics"] for row in means]
    assert "No two rows were folded, as they also differ in: name" in grid.sis("table", "eval/*", *flags)


def test_in_csv_a_metric_name_stays_text_and_infinity_a_number(grid):
    flags = [f"--metric={name}" for name in ("=a:b", "top:max:max", "eval/loss", "state")]
    row = list(csv.DictReader(io.StringIO(stdout(grid, "table", "train/*", "--csv", *flags))))[2]
    assert (row["'=a:b"], row["top:max:max"], row["top:max:max step"], row["eval/loss"]) == ("4.0", "-inf", "1", "nan")
    assert (row["state (metric)"], row["state"]) == ("4.0", "finished")


def test_pandas_takes_the_rows_of_the_console(grid):
    pytest.importorskip("pandas")
    code = """
    import json, pandas
    from sisyphus import tk
    tk.config_manager.load_configs()
    rows = tk.table("train/*", metric="eval/loss", mean_over="seed", sort="eval/loss", descending=True)
    print(repr(rows).splitlines()[0])
    print(json.dumps(pandas.DataFrame(rows).to_dict("list")))
    named = tk.table({"<b>": tk.get_job("train/lr9/seed1")}, metric=["eval/loss:min"])
    print(named[0]["job"], named[0]["eval/loss:min step"], "<b>" in named._repr_html_())
    """
    *_, header, frame, named = grid.python(textwrap.dedent(code)).splitlines()
    frame = json.loads(frame)
    assert re.split("  +", header) == list(frame)
    assert frame["count"] == [2, 2, 1] and frame["eval/loss"][:2] == [21.5, 2.5] and math.isnan(frame["eval/loss"][2])
    assert named == "<b> 2 False"


def test_the_plan_says_how_to_start_from_a_paused_run_without_waking_it(setup):
    sweep = """
    runs = {"good": train("good", "--lr", 1, "--batch", 2), "bad": train("bad", "--lr", 2, "--batch", 1)}
    tk.register_output("best", Sweep(runs, metric="eval/loss", rungs=[2]).out_name)
    """
    new = "tk.register_output('new', train('new', '--lr', 3, '--batch', 1, {}).out_dir)"
    prepare(setup, sweep).manager()
    (found,) = data(prepare(setup, sweep + new.format("")), "plan")["continuations"]
    path = re.search(r'would then train to its end. To avoid that, give (".*")', found["advice"])[1]
    prepare(setup, sweep + new.format(f"init_from={path}")).manager()
    assert jobs(setup)["bad"]["state"] == "paused"
    assert told(setup, "last")["UPHILL_INIT_FROM"] == folder_of(setup, "bad") + "/output/checkpoints/step-2"


def test_the_loser_of_a_sweep_is_paused_in_every_view_and_its_pause_is_no_fault(setup):
    config = """
    runs = {name: train(name, "--lr", lr) for name, lr in [("good", 1), ("bad", 2)]}
    tk.register_output("best", Sweep(runs, metric="eval/loss", mode="min", rungs=[2], keep=0.5).out_name)
    """
    prepare(setup, config)
    assert [one["pause_at"] for one in data(setup, "plan")["submissions"] if one["gpu_hours"]] == [2, 2]
    assert "pauses   at step 2" in stdout(setup, "plan")
    assert "nor any other yet" in setup.sis("table", "TrainingJob", "--metric", "eval/loss")

    log = setup.manager()
    assert re.search(r"paused: Job<\S*bad.*beyond step 2", log) and "1 training paused." in log
    bad = jobs(setup)["bad"]
    assert (bad["state"], bad["paused_at"], bad["metrics"]["eval/loss"]) == ("paused", 2, 4)
    assert "paused(1)" in stdout(setup, "status") and "sis why" not in stdout(setup, "status")
    why = stdout(setup, "why", "bad")
    assert "paused at step 2" in why and "tk.register_output" in why and "interrupted" not in why
    assert data(setup, "find", "^bad$")["jobs"][0]["state"] == "paused"
    assert "bad  paused" in stdout(setup, "graph")
    rows = data(setup, "table", "TrainingJob")["rows"]
    assert [(row["state"], row["paused_at"]) for row in rows] == [("paused", 2), ("finished", None)]
    plan = data(setup, "plan")
    assert (plan["submissions"], plan["paused"]) == ([], [bad["id"]])
    page = Client(setup.start("web", "--port", "0"))
    assert "paused at step 2" in page.text(f"/info/{bad['id']}")
    assert "Paused paused bad" in page.text("/") and "Needs attention" not in page.text("/")
    code = "from sisyphus import tk; tk.config_manager.load_configs(); tk.show(tk.find_jobs(state='paused'))"
    assert re.search("paused +bad", setup.python(code))

    (report,) = (one for one in data(setup, "report")["tasks"] if one["goodput"])
    assert (report["restarts"], report["lost_hours"], report["waited_hours"]) == (0, 0, 0)
    assert "time" not in report["suggested"]
    good = data(setup, "why", "good")
    assert [one["paused"] for one in good["attempts"]] == [True, False]
    queued_h = sum(one["started"] - one["submitted"] for one in good["attempts"]) / 3600
    assert good["goodput"]["waiting"] == pytest.approx(queued_h) and good["goodput"]["restarting"] == 0


def test_every_view_says_where_a_training_was_cut_short(setup):
    prepare(setup, """tk.register_output("score", Step("eval", [train("run").last_checkpoint]).out)""")
    setup.manager()
    training_notes.set_cut_short(folder_of(setup, "run"), training_notes.CutShort(4, 0))
    for words in (["status"], ["why", "run"], ["why", "eval"], ["find", "run"], ["graph"], ["graph", "--format=dot"]):
        assert "cut short at step 4" in stdout(setup, *words), words
    assert [row["cut_short_at"] for row in data(setup, "table", "^(run|eval)$")["rows"]] == [4, 4]
    page = Client(setup.start("web", "--port", "0"))
    assert all("cut short at step 4" in page.text(path) for path in (f"/info/{jobs(setup)['run']['id']}", "/all"))
    code = "from sisyphus import tk; tk.config_manager.load_configs(); job = tk.get_job('run')\n"
    assert setup.python(code + "tk.show(job); tk.show([job]); tk.print_graph(job)").count("cut short at step 4") == 3
    prepare(setup, """tk.register_output("other", Step("other", [train("run").last_checkpoint]).out)""")
    assert re.search(r"finished: Job<.*\(cut short at step 4\)", setup.manager())


def test_each_warning_of_a_script_is_told_once_also_if_it_ends_at_once(setup):
    script = """
    from sisyphus.store import training_notes
    folder = os.path.dirname(os.path.dirname(CHECKPOINTS))
    training_notes.add_warning(folder, "the first, 100%s")
    wait_for("go")
    training_notes.add_warning(folder, "the last")
    """
    prepare(setup, """tk.register_output("score", Step("eval", [train("run").out_dir]).out)""", script)
    manager = setup.start_manager()
    wait_until(lambda: "warns: the first, 100%s" in manager.output)
    assert "run warns: the first" in stdout(setup, "why", "eval")
    release(setup, "go")
    manager.wait()
    assert [manager.output.count(f"warns: the {which}") for which in ("first", "last")] == [1, 1]
    assert data(setup, "why", "run")["warnings"] == ["the first, 100%s", "the last"]


def test_a_plan_says_how_to_continue_the_training_that_differs_in_one_argument(setup):
    def advice(arguments, keep_old=False):
        config = f"tk.register_output('new', train('new', {arguments}).out_dir)\n"
        prepare(setup, config + (old if keep_old else ""))
        return next((one["advice"] for one in data(setup, "plan")["continuations"]), None)

    same = "'--lr', 1, '--steps', 4, '--batch', 1, '--seed', 0"
    old = f"tk.register_output('old', train('old', {same}).out_dir)"
    prepare(setup, old).manager()

    assert advice(same.replace("0", "1")) is None
    assert advice(same.replace("1", "2")) is None
    lower = same.replace("'--lr', 1", "'--lr', 0.5")
    assert 'init_from=old.last_checkpoint, init_roles=["model"].' in advice(lower, keep_old=True)
    assert "checkpoint of step 4, only in args[--lr]: 1 -> 0.5" in stdout(setup, "plan")

    longer = re.search(r"put (Unhashed\(.*\)) after them. Then: sis (.*)", advice(same.replace("4", "6")))
    assert advice(f"{same}, {longer[1]}") is None
    setup.sis(*longer[2].split())
    setup.manager()
    assert told(setup, "last")["first_step"] == 5

    larger = same.replace("'--batch', 1", "'--batch', 2")
    start = re.search(r'add (init_from="[^"]*")\. If the optimizer', advice(larger))[1]
    assert advice(f"{larger}, {start}") is None
    setup.manager()
    assert told(setup, "last")["UPHILL_INIT_FROM"] == folder_of(setup, "old") + "/output/checkpoints/step-6"
