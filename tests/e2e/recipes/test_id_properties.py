"""An id depends on the values of the arguments, and on nothing else."""

import hashlib
import sys

from support.harness import DATA

COUNT = 150
DIGEST_FROM_THE_ORIGINAL = "c4363b3900a1eb0532d470cd0b3dc0abee6ad2cf191a3890b4167f1a58e0a61a"


def ids_and_inputs(setup, order, hash_seed):
    script = DATA / "argument_trees.py"
    return setup.sis(script, COUNT, order, command=[sys.executable], env={"PYTHONHASHSEED": str(hash_seed)})


def test_random_arguments_give_the_originals_ids_and_inputs(setup):
    lines = ids_and_inputs(setup, order=0, hash_seed=0)
    assert hashlib.sha256(lines.encode()).hexdigest() == DIGEST_FROM_THE_ORIGINAL


def test_ids_depend_neither_on_dict_order_nor_on_the_hash_seed(setup):
    first, *others = (ids_and_inputs(setup, *seeds).splitlines() for seeds in [(0, 1), (1, 1), (0, 2)])
    assert len(set(first)) > 0.8 * COUNT
    assert others == [first, first]


def test_a_job_keeps_its_id_through_pickling(setup):
    header = "import pickle\nfrom argument_trees import Holder, Trees\n"
    save = f"""
jobs = [Holder(Trees(seed, loose=loose).tree()) for loose in (True, False) for seed in range({COUNT})]
with open("jobs.pickle", "wb") as file:
    pickle.dump([pickle.dumps(job) for job in jobs], file)
print([job.job_id() for job in jobs], [job.job_id() for job in jobs[:{COUNT}]])
"""
    # The second list is hashed anew from the unpickled arguments.
    load = f"""
with open("jobs.pickle", "rb") as file:
    jobs = [pickle.loads(saved) for saved in pickle.load(file)]
print([job.job_id() for job in jobs], [Holder(job.tree).job_id() for job in jobs[:{COUNT}]])
"""
    saved = setup.python(header + save, env={"PYTHONPATH": str(DATA), "PYTHONHASHSEED": "1"})
    loaded = setup.python(header + load, env={"PYTHONPATH": str(DATA), "PYTHONHASHSEED": "2"})
    assert saved.count("argument_trees/Holder.") == 3 * COUNT
    assert loaded == saved
