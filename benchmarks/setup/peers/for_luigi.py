"""Usage: for_luigi.py build | run. Luigi's local scheduler, which forks a process for each task."""

import sys

import luigi
from graphs import JOBS, TARGETS, file_of, write


class Step(luigi.Task):
    name = luigi.Parameter()
    config = luigi.DictParameter()

    def requires(self):
        return steps(JOBS[self.name][0])

    def output(self):
        return luigi.LocalTarget(file_of(self.name))

    def run(self):
        write(self.name)


def steps(names):
    return [Step(name, JOBS[name][1]) for name in names]


if sys.argv[1] == "build":
    worker = luigi.worker.Worker()
    succeeded = all(worker.add(step) for step in steps(TARGETS))
else:
    succeeded = luigi.build(steps(TARGETS), local_scheduler=True, workers=2, log_level="WARNING")
sys.exit(not succeeded)
