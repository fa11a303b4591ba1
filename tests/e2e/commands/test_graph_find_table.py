"""`sis graph`, `sis find` and `sis table`."""

import csv
import io

import pytest
from support.inspect_lab import data, lab, shared_lab, stdout

HOSTILE = 'a"b\\ <script>&amp;]'


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    setup = shared_lab(
        tmp_path_factory,
        f"""
        corpus = Step("corpus")
        corpus.add_alias({"A" + HOSTILE!r})
        for number, lr, remark, score in [(2, -0.5, "=1+1", 1.5), (10, 0.25, "a;@b", float("nan")), (11, 1, "", None)]:
            config = {{"optimizer": {{"lr": lr}}, "remark": remark, "same": 1}}
            does = "assert self._sis_kwargs['config']['remark']"
            train = Step("train", [corpus.out], does, {{"gpu": 1}}, config)
            train._sis_aliases = {{f"train/{{number}}"}}
            evaluation = Step("eval", [train.out], "self.score.set(self.result)")
            evaluation._sis_aliases, evaluation.result = {{f"eval/{{number}}"}}, score
            output(evaluation, f"scores/{{number}}")
        """,
        "def engine():\n from sisyphus.engines import LocalEngine\n return LocalEngine(cpus=2, gpus=2)",
    )
    setup.manager(status=1)
    return setup


def test_a_table_has_the_arguments_that_differ_upstream_and_the_results(sweep):
    rows = data(sweep, "table", "eval/*")["rows"]
    assert [(row["name"], row["state"], row["variables"]) for row in rows] == [
        ("eval/2", "finished", {"score": 1.5}),
        ("eval/10", "finished", {"score": "nan"}),
        ("eval/11", "waiting", {}),
    ]
    assert rows[0]["arguments"] == {
        'inputs[0] > config["optimizer"]["lr"]': -0.5,
        'inputs[0] > config["remark"]': "=1+1",
    }
    assert [row["gpu_hours"] for row in rows] == [0, 0, 0]
    assert all(row["gpu_hours"] > 0 for row in data(sweep, "table", "^train/")["rows"])
    assert stdout(sweep, "table", "eval/*").splitlines()[1].split() == [
        "eval/2",
        "-0.5",
        "=1+1",
        "1.5",
        "finished",
        "0",
    ]
    assert "sis find" in sweep.sis("table", "*nothing(", status=1)


def test_text_stays_text_in_a_spreadsheet(sweep):
    header, *rows = csv.reader(io.StringIO(stdout(sweep, "table", "train/*", "--csv", "config.py")))
    assert header == ["job", 'config["optimizer"]["lr"]', 'config["remark"]', "state", "gpu_hours"]
    assert [row[1:3] for row in rows] == [["-0.5", "'=1+1"], ["0.25", "a;'@b"], ["1", ""]]


def test_find_searches_jobs_outputs_and_config_functions(sweep):
    found = data(sweep, "find", "/11$|py")
    assert {job["name"]: job["state"] for job in found["jobs"]} == {"train/11": "error", "eval/11": "waiting"}
    assert [(output["name"], output["state"]) for output in found["outputs"]] == [("scores/11", "error")]
    assert found["functions"] == [{"name": "config.py", "file": "config.py", "line": 3}]
    assert "not a regular expression" in sweep.sis("find", "*", status=1)


def test_find_names_config_functions_where_there_is_no_default_config(setup):
    setup.write("config/__init__.py")
    setup.write(
        "config/asr/big.py", "raise SystemExit('it was run')\nasync def baseline(): pass\ndef _baseline(): pass"
    )
    assert stdout(setup, "find", "base").split() == [
        "Config",
        "functions",
        "config.asr.big.baseline",
        "config/asr/big.py:2",
    ]


def test_the_tree_leads_from_a_result_to_its_inputs(sweep):
    assert stdout(sweep, "graph", "scores/11", "config.py").splitlines() == [
        "eval/11  waiting  -> scores/11",
        "└─ train/11  error",
        f"   └─ A{HOSTILE}  finished",
    ]


def test_names_stay_text_in_dot_and_mermaid(sweep):
    dot, mermaid = (stdout(sweep, "graph", "--format", form, "config.py") for form in ("dot", "mermaid"))
    assert r'n0 [label="Aa\"b\\ <script>&amp;amp;]\nfinished"' in dot
    assert 'n0["Aa#34;b#92; #60;script#62;#38;amp#59;#93;<br>finished"]' in mermaid
    assert dot.count(" -> ") == mermaid.count(" --> ") == 6


def test_folding_keeps_every_job_and_singles_out_the_failed(sweep):
    nodes = data(sweep, "graph", "--max-nodes", "4")["nodes"]
    assert [(node["label"], node["counts"], node["inputs"]) for node in nodes[1:]] == [
        ("2 x Step", {"finished": 2}, [0]),
        ("3 x Step", {"waiting": 1, "finished": 2}, [1, 3]),
        ("train/11", {"error": 1}, [0]),
    ]
    assert [len(node["jobs"]) for node in data(sweep, "graph", "--max-nodes", "1")["nodes"]] == [7]


def test_the_commands_walk_long_chains_and_dense_layers(setup):
    lab(
        setup,
        """
        paths = []
        for layer in range(40):
            paths = [Step(f"{side}{layer}", paths).out for side in "ab"]
        for link in range(3000):
            paths = [Step(f"c{link}", paths).out]
        tk.register_output("end", paths[0])
        """,
    )
    assert stdout(setup, "graph").splitlines() == ["3080 x Step  runnable(2) waiting(3078)  -> end"]
    assert data(setup, "status")["outputs"][0]["state"] == "runnable"
