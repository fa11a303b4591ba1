"""Random setups, with the removing commands at random moments. REMOVAL_SEEDS=100 tries more of them."""

import os
import random

import pytest
from support.harness import wait_until
from support.removal_lab import SPELLINGS, YES, await_pause, config, neighbour, prepare, resume, seen, stored

_MOST_FILE_OPERATIONS = 120  # about as many as a command makes here


class Lab:
    """Knows what each job needs from how it was built, and reads none of Uphill's records."""

    def __init__(self, setup, other, dice):
        self.setup, self.other, self.dice = setup, other, dice
        plain = [f"plain{number}" for number in range(9)]
        self.links = dict.fromkeys(plain) | {f"link{number}": dice.choice(plain) for number in range(4)}
        self.readers = {}  # by name: its setup, and the job that it reads
        self.managers = []

    def job(self, name):
        return f"Stored({name!r}, {self.links[name]!r})"

    def behind(self, names):
        return {*names, *filter(None, map(self.links.get, names))}

    def readings(self, prefix, count):
        """The body of a config with so many readers, and the job that each reads."""
        whole = sorted(name for name in stored(self.setup) if self.behind([name]) <= stored(self.setup).keys())
        reads = {f"{prefix}{number}": self.dice.choice(whole) for number in range(count)}
        calls = (f"reader({name!r}, {self.job(job)}, {self.dice.choice(SPELLINGS)!r})" for name, job in reads.items())
        return "; ".join(calls), reads

    def start_readers(self, prefix, body, reads):
        where = self.dice.choice([self.setup, self.other])
        self.managers.append(manager := where.start_manager(config(where, f"{prefix}.py", body)))
        self.readers |= {name: (where, job) for name, job in reads.items()}
        return where, manager

    def command(self):
        """Its words, and the jobs that it must keep for its configs; None if it does not collect all others."""
        target = self.dice.choice(sorted(stored(self.setup)))
        kind = self.dice.choice(["gc", "unused", "move", "keep value", "descendants", "fresh", "fresh"])
        if kind == "descendants":
            return ["s", "remove_job_and_descendants", "--job", stored(self.setup)[target].name, "config.py"], None
        if kind == "fresh":
            return ["retry", "--fresh", f"work/lab/{stored(self.setup)[target].name}", "config.py"], None
        configs, used = [], set()
        for number in range(self.dice.randint(1, 3)):
            body, reads = self.readings(f"planned{self.dice.getrandbits(20)}", 3)
            configs.append(config(self.setup, f"named{number}.py", body))
            used |= self.behind(reads.values())
        if kind == "keep value":
            return ["s", "clean_by_keep_value", "--keep_value", "20", "config.py", *configs], used
        words = {"gc": ["gc", "--yes"], "unused": ["s", "clean_unused"], "move": ["s", "clean_unused", "--mode=move"]}
        return [*words[kind], *configs], used


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMOVAL_SEEDS", "4"))))
def test_nothing_that_is_needed_or_live_is_ever_removed(setup, request, seed):
    dice = random.Random(seed)
    prepare(setup)
    other = neighbour(setup)
    request.addfinalizer(other.end_processes)
    lab = Lab(setup, other, dice)
    if dice.random() < 0.5:  # the package lies on another disk
        (setup.path.with_name("disk")).mkdir()
        (setup / "work/lab").symlink_to(setup.path.with_name("disk"))
    own = setup.write("work/lab/corpus.preprocessed/finished/data", "mine")
    config(setup, "config.py", f"keep_behind({', '.join(map(lab.job, lab.links))})")

    setup.manager()
    body, reads = lab.readings("early", 3)  # one more than there is room for
    lab.start_readers("early", body, reads)
    wait_until(lambda: len(list((setup / "work/lab").glob("Reader.*/.uphill/run.1/intent.1"))) == len(reads))
    live = lab.behind(reads.values())

    for round_ in range(3):
        before, (words, used) = stored(setup).keys(), lab.command()
        late_body, late_reads = lab.readings(f"late{round_}-", 1)
        pause = {"PAUSE": str(dice.randint(1, _MOST_FILE_OPERATIONS))}
        command = setup.start(*words, answers=YES, env=pause)
        if is_raced := await_pause(setup, command):
            where, manager = lab.start_readers(f"late{round_}", late_body, late_reads)
            wait_until(lambda: late_reads.keys() <= set(where.runs()) or manager.process.poll() is not None)  # noqa: B023
            if (found := lab.behind(late_reads.values())) <= stored(setup).keys():
                live |= found
            resume(setup)
        assert "Traceback" not in command.wait(status=None), words
        after = stored(setup).keys()
        assert live | (used or set()) <= after, (words, command.output)
        if used is not None and not is_raced and "--keep_value" not in words:
            assert after == (live | used) & before, (words, command.output)

    for where in (setup, other):
        where.write("go")
    for manager in lab.managers:
        manager.wait(status=None)
    for name, (where, job) in lab.readers.items():
        if name.startswith("early"):
            assert seen(where, name)[1][0] == (lab.links[job] or job)
        if name in where.runs():
            first, last = seen(where, name)
            assert first in (None, last)
    assert own.read_text() == "mine"
