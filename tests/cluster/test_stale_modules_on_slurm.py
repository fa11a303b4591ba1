"""Imports on other hosts, under srun and in a container."""

import sys

import pytest
from support.images import build_image
from support.imports_lab import SCRIPT, edit_modules, stale, write_modules


@pytest.mark.parametrize("in_image", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_module_that_only_another_node_imports_makes_a_training_stale(site, in_image):
    rqmt = {"image": str(build_image(site.path.parent, "tiny", "export PYTHONPATH=/opt/own\n"))} if in_image else {}
    write_modules(site)
    site.write("code/train.py", f"{SCRIPT}assert ('/opt/own' in sys.path) == {in_image}")
    site.write("data/text", "x" * 2_000_000)
    site.config(f"""
        from sisyphus.jobs import TrainingJob

        options = dict(nodes=2, launcher="srun", python={sys.executable!r}, rqmt={rqmt})
        hashed = TrainingJob(tk.hashed_code("code/train.py"), [tk.hashed_file("data")], **options)
        tk.register_output("a", hashed.out_dir)
        tk.register_output("b", TrainingJob("code/train.py", **options).out_dir)
    """)
    site.manager()
    edit_modules(site, "SIZE = 2  # enough")
    assert stale(site) == [[], []]
    site.write("code/on_rank_1.py", "SIZE = 4")
    assert sorted(stale(site)) == [[], ["code/on_rank_1.py"]]
    site.manager()
    assert len(site.jobs("TrainingJob")) == 3
