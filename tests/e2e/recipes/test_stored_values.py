"""Stored values with torch, and NumPy's numbers in a real setup."""

import ast
import collections
import pathlib

import numpy as np
import pytest
import torch
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus.job_path import Variable


def stored(text):
    pathlib.Path("v").write_text(text + "\n")
    return Variable("v")


class Boastful:
    def __repr__(self):
        return "1"


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [
        np.arange(3),
        np.array(1.5),
        {"a": [torch.tensor(1.5)]},
        np.datetime64(1, "ns"),
        collections.Counter("a"),
        pathlib.PurePath("a"),
        Boastful(),
        cyclic(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_read_back_fails_at_once_and_leaves_the_earlier_value(value):
    variable = stored("1")
    with pytest.raises(TypeError, match=r"The variable .*/v cannot hold .*pickle=True"):
        variable.set(value)
    assert variable.get() == 1
    Variable("pickled", pickle=True).set(value)


def test_stored_scalars_are_read_without_numpy(setup):
    setup.write("v", repr({np.int64(1): np.float32(0.5), "b": np.True_}))
    code = "import sys; sys.modules['numpy'] = None; from sisyphus import tk; print(tk.Variable('v').get())"
    assert setup.python(code) == "{1: 0.5, 'b': True}\n"


def test_numpys_numbers_in_requirements_hooks_and_settings_are_recorded_as_numbers(setup):
    setup.settings("""
        import numpy as np
        PLOGGING_INTERVAL = WAIT_PERIOD_BETWEEN_CHECKS = np.float32(0.5)

        def engine():
            from sisyphus.engines import LocalEngine
            return LocalEngine(cpus=np.int64(2), mem=np.float32(4))

        def check_engine_limits(current_rqmt, task):
            return current_rqmt | {"cpu": np.minimum(current_rqmt["cpu"], 2)}
    """)
    setup.recipe("""
        import numpy as np

        class Flaky(Job):
            def __init__(self):
                self.out = self.output_path("out")

            def tasks(self):
                rqmt = {"cpu": np.int32(3), "mem": np.float32(0.5), "nodes": np.int64(1), "own": [np.int64(4)]}
                yield Task("run", rqmt=rqmt, tries=np.int64(2))

            def completed_fraction(self):
                return np.float32(0.25)

            def run(self):
                is_first = not exists("runs.log")
                note("run")
                assert not is_first
                write(self.out)
    """)
    setup.config('tk.register_output("a", Flaky().out)')
    setup.manager(env={"SIS_JOB_AUTO_CLEANUP": "False"})
    assert setup.runs() == ["run", "run"]
    _, entry = ast.literal_eval((setup.job("Flaky") / "submit_log.run").read_text().splitlines()[0])
    assert [entry[key] for key in ("cpu", "mem", "nodes", "own", "completed_fraction")] == [2, 0.5, 1, [4], 0.25]
