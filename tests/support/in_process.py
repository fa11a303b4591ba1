"""A fixture for tests that use the job model inside pytest's own process, and jobs for them."""

import pytest

from sisyphus import Job, block, gs, tk
from sisyphus.base import notices
from sisyphus.job import created_jobs


class Step(Job):
    def __init__(self, x=None, y=None):
        self.x = x
        self.out = self.output_path("out")
        self.var = self.output_var("var")

    def run(self):
        pass


def echo(*args, **kwargs):
    return args, kwargs


def finish(job):
    """Leaves the files of a finished job."""
    job._sis_setup_directory()
    open(job._sis_path("finished"), "w").close()


@pytest.fixture(autouse=True)
def empty_model(tmp_path, monkeypatch):
    """An empty graph in an empty folder. Whatever a test assigns on `gs` is undone."""
    settings = dict(vars(gs))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notices, "_shown", set())
    monkeypatch.setattr(block, "open_blocks", ())
    gs.BASE_DIR = str(tmp_path)
    forget_jobs()
    yield
    forget_jobs()
    vars(gs).update(settings)


def forget_jobs():
    created_jobs.clear()
    tk.sis_graph.__init__()
