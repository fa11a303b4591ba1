"""The LibriSpeech 100 h GMM baseline. It needs i6_core and i6_experiments in recipe/."""

import hashlib
import time

from i6_experiments.common.baselines.librispeech.ls100.gmm import baseline_config

from sisyphus import tk


def gmm():
    wall, cpu = time.perf_counter(), time.process_time()
    baseline_config.run_librispeech_100_common_baseline()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"BUILD wall={wall:.3f} cpu={cpu:.3f}", flush=True)


def digest():
    gmm()
    ids = sorted(job.job_id() for job in tk.sis_graph.jobs())
    print("DIGEST", hashlib.sha256("\n".join(ids).encode()).hexdigest(), flush=True)
