"""The workloads. Sizes come from environment variables."""

import io
import os
import tarfile
import time

from recipe.bench import Array, Sleep, Step, Trivial

from config.shape import LAYERS, job_config, parents, width
from sisyphus import tk


def _size(default):
    return int(os.environ.get("BENCH_N", default))


def _layers(source=None):
    """Builds the layered graph, registers the last layer as outputs, returns the jobs by layer."""
    layer_width = width(_size(10_000))
    previous = [source] * layer_width
    layers = []
    for layer in range(LAYERS):
        jobs = []
        for index in range(layer_width):
            left, right = parents(index, layer_width)
            jobs.append(Step(previous[left], previous[right], job_config(layer, index)))
        layers.append(jobs)
        previous = [job.out for job in jobs]
    for index, path in enumerate(previous):
        tk.register_output(f"layered/{index}.txt", path)
    return layers


def layered():
    """The layered graph."""
    wall, cpu = time.perf_counter(), time.process_time()
    layers = _layers()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    jobs = sum(map(len, layers))
    print(f"BUILD jobs={jobs} wall={wall:.3f} cpu={cpu:.3f} last={layers[-1][-1].job_id()}", flush=True)


def seed_finished():
    """Writes every job of the layered graph as finished and cleaned up an hour ago."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("finished"))
        tar.addfile(tarfile.TarInfo("finished.run.1"))
    files = {"output/out.txt": b"done\n", "info": b"", "finished.tar.gz": archive.getvalue()}
    then = time.time() - 3600
    for jobs in _layers():
        for job in jobs:
            output_dir = os.path.dirname(job.out.get_path())
            os.makedirs(output_dir, exist_ok=True)
            for name, content in files.items():
                path = os.path.join(os.path.dirname(output_dir), name)
                with open(path, "wb") as f:
                    f.write(content)
                os.utime(path, (then, then))


def one_new():
    """The layered graph and one more job at its end. Each value of BENCH_NEW is a new job."""
    last = _layers()[-1]
    job = Trivial("new-" + os.environ.get("BENCH_NEW", "0"), [last[0].out, last[1].out])
    tk.register_output("new.txt", job.out)


def chain():
    """Each job waits for the one before."""
    inputs = []
    for index in range(_size(20)):
        inputs = [Trivial(f"chain-{index}", inputs).out]
    tk.register_output("chain.txt", inputs[0])


def fan_out():
    """Independent jobs and one join."""
    outputs = [Trivial(f"fan-{index}").out for index in range(_size(1000))]
    tk.register_output("join.txt", Trivial("join", outputs).out)


def array():
    """One job with many task ids."""
    tk.register_output("items", Array(_size(1000)).items)


def idle():
    """The layered graph waits for one sleeping job."""
    _layers(Sleep(float(os.environ.get("BENCH_SLEEP", "180"))).out)
