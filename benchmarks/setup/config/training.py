"""One training with two ranks. BENCH_SCRIPT holds the script and its arguments, as a shell would take them."""

import os
import shlex

from sisyphus import tk
from sisyphus.jobs import TrainingJob


def py():
    script, *args = shlex.split(os.environ["BENCH_SCRIPT"])
    args += ["--out", TrainingJob.OUT_DIR]
    tk.register_output("model", TrainingJob(tk.Path(script), args=args, procs_per_node=2, rqmt={"cpu": 2}).out_dir)
