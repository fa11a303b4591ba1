"""Jobs that use a training's checkpoints while it runs, under a real manager."""

import os

import pytest
from support.evaluation_lab import kept_steps, output_of_training, prepare
from support.harness import wait_until

each_layout = pytest.mark.parametrize("layout", ["plain", "pattern"])


@each_layout
def test_a_checkpoint_is_used_while_the_training_runs_and_outlives_its_pruning(setup, layout):
    prepare(
        setup,
        f"""
        train = training(1, "wait:go", 2, 3, layout={layout!r})
        tk.register_output("early", score(train.checkpoint(1)))
        tk.register_output("slow", score(train.checkpoint(1), gate="saved-3"))
        tk.register_output("two", train.checkpoint(2))
        tk.register_output("last", score(train.last_checkpoint))
        """,
    )
    manager = setup.start_manager()
    wait_until((setup / "output/early").exists)
    assert (output_of_training(setup) / "checkpoints/step-1/state").read_text() == "1"
    setup.write("go")
    manager.wait()
    assert sorted(setup.runs()) == ["score 1", "score 1", "score 3"]
    assert (setup / "output/two/state").read_text() == "2"
    assert (output_of_training(setup) / "last_checkpoint/state").read_text() == "3"
    assert kept_steps(setup) == [2]
    assert not os.path.lexists(output_of_training(setup) / "checkpoints/step-1")


def test_a_checkpoint_is_kept_until_the_training_that_continues_from_it_is_finished(setup):
    prepare(
        setup,
        """
        old = training(1, 2, layout="pattern")
        for name, start in {"early": old.checkpoint(1), "last": old.last_checkpoint}.items():
            new = TrainingJob("more.py", [old.out_dir, TrainingJob.OUT_DIR], init_from=start)
            tk.register_output(name, new.out_dir)
        """,
    )
    setup.write(
        "more.py", "import os, shutil, sys; shutil.copy(os.environ['UPHILL_INIT_FROM'] + '/state', sys.argv[2])"
    )
    setup.manager()
    assert [(setup / "output" / name / "state").read_text() for name in ("early", "last")] == ["1", "2"]


def test_a_pruned_checkpoint_and_one_never_written_are_reported_as_such(setup):
    config = 'train = training(1, 2, "wait:go")\ntk.register_output("out", train.out_dir)\n'
    prepare(setup, config)
    first = setup.start_manager()
    wait_until((setup / "saved-2").exists)
    first.kill()
    setup.config(config + "for step in (1, 2, 7): tk.register_output(str(step), score(train.checkpoint(step)))")
    second = setup.start_manager()
    wait_until(lambda: "was pruned while no job was waiting for it. Ask for one that it has: 2." in second.output)
    wait_until(setup.runs)
    assert "Checkpoint 7" not in second.output
    setup.write("go")
    output = second.wait(status=1)
    assert "Checkpoint 7 of" in output and "was never written, and the training is finished" in output
    assert setup.runs() == ["score 2"]


SELECTION = """
train = training(1, "wait:go", 2, 3, 4, layout={layout!r})
scores = {{1: float("nan"), 2: 0.5, 3: 0.5, 4: 0.9}}
results = train.on_checkpoint(lambda step, checkpoint: score(checkpoint, scores))
best = SelectBestJob(results)
for name in ("checkpoint", "step", "score", "table"):
    tk.register_output(name, getattr(best, f"out_{{name}}"))
"""


@each_layout
def test_checkpoints_await_evaluation_and_selection_while_no_manager_runs(setup, layout):
    prepare(setup, SELECTION.format(layout=layout))
    first = setup.start_manager()
    wait_until(lambda: "finished: Job<work/lab/Score" in first.output)
    first.kill()
    setup.write("go")
    wait_until((output_of_training(setup).parent / "finished.run.1").exists)
    assert kept_steps(setup) == [1, 2, 3, 4] and setup.runs() == ["score 1"]

    setup.manager()
    assert sorted(setup.runs()) == ["score 1", "score 2", "score 3", "score 4"]
    assert (setup / "output/checkpoint/model/weights").read_text() == "2"
    assert [(setup / "output" / name).read_text().strip() for name in ("step", "score")] == ["2", "0.5"]
    rows = [line.split() for line in (setup / "output/table").read_text().splitlines()]
    assert rows == [["step", "score"], ["1", "nan"], ["2", "0.5", "best"], ["3", "0.5"], ["4", "0.9"]]
    assert kept_steps(setup) == [4]

    output = setup.manager()
    assert len(setup.runs()) == 4 and "pruned" not in output
    assert setup.sis("console", "--script", "-c", "print(len(tk.sis_graph.jobs()), 'jobs')").endswith("6 jobs\n")


EACH = """
train = training(1, 2, "wait:go", 3)

def evaluate(step, checkpoint):
    {first_line}
    tk.register_output(f"score-{{step}}", score(checkpoint{more}))

train.on_checkpoint(evaluate)
"""


def test_an_evaluated_checkpoint_is_let_go_and_a_later_function_skips_it(setup):
    prepare(setup, EACH.format(first_line="", more=""))
    manager = setup.start_manager()
    wait_until(lambda: (setup / "output/score-2").exists() and kept_steps(setup) == [2])
    setup.write("go")
    manager.wait()
    assert sorted(setup.runs()) == ["score 1", "score 2", "score 3"]

    setup.config(EACH.format(first_line="", more=", gate='go'"))
    output = setup.manager()
    assert "evaluate skips checkpoint 1 of" in output and "evaluate skips checkpoint 2 of" in output
    assert setup.runs()[3:] == ["score 3"]


def test_a_mistake_in_the_function_costs_neither_the_training_nor_that_checkpoint(setup):
    prepare(setup, EACH.format(first_line="1 / (step - 1)", more=""))
    setup.write("go")
    output = setup.manager(status=1)
    assert "ZeroDivisionError" in output and "evaluate failed for checkpoint 1" in output
    assert sorted(setup.runs()) == ["score 2", "score 3"]
    setup.config(EACH.format(first_line="", more=""))
    setup.manager()
    assert setup.runs()[2:] == ["score 1"]


def test_the_best_of_several_trainings_is_selected_by_a_key_also_in_tk_run(setup):
    prepare(setup, "pass")
    output = setup.python("""
        import sisyphus
        from lab import *
        results = {}
        for name, steps in {"short": (1, 2), "long": (3, 5)}.items():
            results[name] = training(*steps).on_checkpoint(lambda step, path: {"acc": score(path)}, name="dev")
        best = SelectBestJob(results, "max", key="acc")
        tk.run(best.out_table, quiet=True)
        print(read(best.out_table))
    """)
    rows = [line.split() for line in output.strip().splitlines()[-5:]]
    assert rows[0] == ["results", "step", "acc"] and rows[1] == ["short", "1", "1"]
    assert rows[4] == ["long", "5", "5", "best"]
