"""`sis diff`."""

import shutil
import tarfile

import pytest
from support.harness import DATA
from support.inspect_lab import data, jobs, lab, stdout

from sisyphus.store import argument_records

CHAIN = """
first = Step("first", config={{"optimizer": {{"lr": {lr}, "kind": "adam"}}, "layers": {layers}}})
second = Step("second", [first.out])
third = Step("third", [second.out, first.out])
output(Step("last", [third.out]))
"""


def found(setup, *arguments):
    return [(one["argument"], one["before"], one["after"]) for one in data(setup, "diff", *arguments)["changes"]]


def test_a_nested_value_three_jobs_upstream_is_named_after_clean_up(setup):
    lab(setup, CHAIN.format(lr=0.001, layers=2))
    setup.manager()
    old = jobs(setup)
    setup.config(CHAIN.format(lr=0.1, layers=3))
    setup.manager()
    later = jobs(setup)
    setup.sis("shortcut", "clean_jobs")
    setup.config(CHAIN.format(lr=0.001, layers=2))
    setup.sis("shortcut", "clean_jobs")
    assert not (setup / old["first"]["folder"] / "job.save").exists()

    setup.config(CHAIN.format(lr=0.0003, layers=2))
    text = stdout(setup, "diff", "last.txt", "config.py")
    assert '  config["optimizer"]["lr"]: 0.001 -> 0.0003\n' in text and "layers" not in text
    answer = data(setup, "diff", "last.txt")
    (change,) = answer["changes"]
    assert (answer["other"], change["other"]) == (old["last"]["id"], old["first"]["id"])
    assert (change["through"], change["hashed"]) == (["inputs[0]", "inputs[1]"], True)

    against_later = found(setup, "last", later["last"]["id"][-7:], "config.py")
    assert against_later == [('config["optimizer"]["lr"]', "0.1", "0.0003"), ('config["layers"]', "3", "2")]
    assert "same job" in stdout(setup, "diff", "last", "last.txt")

    shutil.rmtree(setup / old["first"]["folder"])
    assert f"{old['first']['id']} has left no record" in stdout(setup, "diff", "last", old["last"]["id"])


def test_what_does_not_enter_the_id_is_told_apart(setup):
    recipe = """
        class Own(Job):
            __sis_version__ = {version}
            def __init__(self, size, mem):
                self.out = self.output_path("out")
            @classmethod
            def hash(cls, arguments):
                return super().hash({{"size": arguments["size"]}})
            def run(self):
                write(self.out)
    """
    setup.recipe(recipe.format(version=1))
    setup.config("tk.register_output('own', Own(1, mem=2).out)")
    assert "no other job" in stdout(setup, "diff", "own")
    setup.manager()
    setup.config("tk.register_output('own', Own(5, mem=4).out)")
    assert "  size: 1 -> 5\n  mem: 2 -> 4  (not hashed)\n" in stdout(setup, "diff", "own")
    setup.recipe(recipe.format(version=2))
    setup.config("tk.register_output('own', Own(1, mem=2).out)")
    assert "__sis_version__ has changed" in stdout(setup, "diff", "own")


@pytest.mark.parametrize("saved_jobs_load", [True, False])
def test_the_originals_jobs_are_followed_into_a_cleaned_one(setup, saved_jobs_load):
    shutil.copytree(DATA / "old-setup", setup.path, dirs_exist_ok=True)
    with tarfile.open(setup / "work.tar.gz") as tar:
        tar.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)  # Python 3.11.4 added it
        tar.extractall(setup.path)
    for file in [] if saved_jobs_load else (setup / "work").rglob("job.save"):
        file.write_bytes(b"cgone\nJob\n.")
    config = setup / "config/__init__.py"
    config.write_text(config.read_text().replace("a b c d e", "a b c d f"))
    assert found(setup, "jobs/array") == [("text", "'a b c d e'", "'a b c d f'")]


def differing(before, after):
    trees = [argument_records.record("", {"args": value})["arguments"] for value in (before, after)]
    return [(route, *map(argument_records.text_of, values)) for _, route, values in argument_records.varying(trees)]


def test_a_command_line_is_compared_by_its_options():
    before, after = ["in", "--lr", "0.1", "--seed=1", "a.b=2"], ["in", "--amp", "--lr", "0.2", "--seed=1", "a.b=3"]
    assert differing(before, after) == [
        ("args[--lr]", "'0.1'", "'0.2'"),
        ("args[a.b]", "'2'", "'3'"),
        ("args[--amp]", "(absent)", "(given)"),
    ]
    assert differing(["-a", "-b"], ["-b", "-a"]) == [("args", "['-a', '-b']", "['-b', '-a']")]
    assert differing(["--lr=1"], ["--lr", "1"]) == [("args", "['--lr=1']", "['--lr', '1']")]
    assert differing([1, 2], (1, 2)) == [("args", "[1, 2]", "(1, 2)")]
    assert differing([1, 2], [1, 2, 3]) == [("args[2]", "(absent)", "3")]


def test_the_text_in_an_info_file_is_compared_inside_literals():
    info = "PARAMETER: c: {{'lr': {}, 'f': <function f at 0x{}>, 'p': <Path /a/work/m/J.{}/output/o>}}\nALIAS: a\n"
    trees = [argument_records.from_info(info.format(*values)) for values in ((1, "a1", "A" * 12), (2, "b2", "B" * 12))]
    (_, lr, values), (_, path, paths) = argument_records.varying(trees)
    assert (lr, values) == ('c["lr"]', ["1", "2"])
    assert (path, list(map(argument_records.job_of, paths))) == ('c["p"]', ["m/J." + "A" * 12, "m/J." + "B" * 12])


def test_the_nearest_job_is_found_in_a_sweep_too_large_to_compare_in_full(setup):
    recipe = """
        class Point(Job):
            def __init__(self, seed, lr):
                self.out = self.output_path("out")
    """
    setup.recipe(recipe)
    sweep = "for seed in range(150): tk.register_output(f'seed{{seed}}', Point(seed, {lr}).out)"
    setup.config(sweep.format(lr=1))
    set_up = (
        "[job._sis_setup_directory() for job in sorted(tk.sis_graph.jobs(), key=lambda job: job._sis_kwargs['seed'])]"
    )
    setup.sis("console", "--script", "-c", set_up)
    setup.config(sweep.format(lr=2))
    assert found(setup, "seed0") == [("lr", "1", "2")]
