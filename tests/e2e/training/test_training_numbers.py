"""NumPy's numbers serve wherever the job library or a training script asks for a number."""

import numpy as np
import pytest
from support import ranks
from support.training_lab import prepare, submissions, told

from sisyphus import runtime
from sisyphus.base.errors import BadValue
from sisyphus.jobs import GangJob, Recovery, TrainingJob, WorkerGroup


def test_jobs_have_the_ids_that_pythons_numbers_give():
    assert TrainingJob("np.py", nodes=np.int64(2), procs_per_node=np.int8(100)) is TrainingJob("np.py", nodes=200)
    controller = WorkerGroup(["np"])
    gang = GangJob(controller, {"a": WorkerGroup(["np"], count=np.int64(2), cpu=np.float32(1))}, nodes=np.int64(1))
    assert gang is GangJob(controller, {"a": WorkerGroup(["np"], count=2)})


def test_a_fraction_is_still_no_count():
    with pytest.raises(BadValue, match="whole number"):
        Recovery(retries=np.float32(1.5))


def test_a_training_recovers_by_them(setup):
    recover = "Recovery(retries=np.int64(1), after=np.float32(0), grace=np.int32(1))"
    prepare(setup, f"nodes=np.int64(2), spare_nodes=np.int64(0), recover={recover}", "meet(); sys.exit(RUN == 0)")
    setup.write("config.py", "import numpy as np\n" + (setup / "config.py").read_text())
    setup.manager()
    assert (told(setup, "1.1")["WORLD_SIZE"], submissions(setup)[0]["nodes"]) == ("2", 2)


def test_a_script_saves_by_them(tmp_path):
    assert ranks.run(tmp_path, 1, "use_numpys_numbers")[0].result == (1, 5, 5, False)


def test_names_hold_them():
    runtime.names.set("numpy", {"port": np.int64(7), "loss": np.float32(0.5)})
    assert runtime.names.get("numpy") == {"port": 7, "loss": 0.5}
