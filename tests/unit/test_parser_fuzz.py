"""Each parser that we wrote gets seeded mutations of good input. It may answer or refuse, but never crash."""

import contextlib
import json
import math
import os
import random
import re
import tarfile
from xml.etree import ElementTree

import pytest
from support.harness import DATA

from sisyphus.base import units, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.hostlist import expand_counts, expand_hosts
from sisyphus.base.units import MOST_HOSTS
from sisyphus.engines.batch.scheduler import Reply, Tag
from sisyphus.engines.hosts.pool import read_hostfile
from sisyphus.engines.partitions import limit_of, read_partitions
from sisyphus.engines.sge import qstat
from sisyphus.engines.sge.site import Site
from sisyphus.engines.slurm import control, placement
from sisyphus.store import literals, metrics_file, records

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
PIECES = [
    *"[](){}<>,:-=.#@|*'\"\\ \t\n\r\0\x1f0x²٣é\ufeff",
    *("-1", "1e999", "1e308", "nan", "inf", "null", "None", "[]", "{}", "true", "999999999", "9" * 400, "[" * 2000),
]


def mutations(*samples):
    chance = random.Random(samples[0])
    for _ in range(ROUNDS):
        text = chance.choice(samples)
        for _ in range(chance.randint(1, 3)):
            start = chance.randint(0, len(text))
            end = start + chance.choice([0, 0, 1, 1, 2, 5, len(text) // 2])
            digits = [place for place, character in enumerate(text) if character.isdigit()]
            if digits and chance.random() < 0.3:  # most conversions are of numbers
                start = chance.choice(digits)
                end = start + 1
            text = text[:start] + chance.choice([*PIECES, "", "", text[start:end] * 2]) + text[end:]
        yield text


def results(parse, *samples, refusal=UserError):
    """What `parse` made of the mutations that it accepted."""
    found = []
    for text in mutations(*samples):
        try:
            with contextlib.suppress(refusal):
                found.append(parse(text))
        except Exception as error:
            raise AssertionError(f"{text[:1000]!r} crashes it") from error
    assert len(found) > ROUNDS // 50, "too few get past the first check to tell anything"
    return found


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file").unlink(missing_ok=True)  # some filesystems flush a file that is overwritten
        (tmp_path / "file").write_bytes(text.encode())
        return str(tmp_path / "file")

    return save


def answering(text):
    return lambda command: Reply(text.split("\n"), "", 0)


def test_host_lists():
    for hosts in results(expand_hosts, "n[08-10],gpu3", "r[1,3-4]-n[1-2].lab"):
        assert 0 < len(hosts) <= MOST_HOSTS and not set("[],") & set("".join(hosts))
    assert all(
        0 <= count < 10**6 for counts in results(expand_counts, "2(x3),1", "16,128(x20)", "1234") for count in counts
    )


def test_host_files(saved):
    sample = "a slots=4  # big\nme@n[01-03]:2\nfd00::4 max-slots=8\n"
    for hosts in results(lambda text: read_hostfile(saved(text)), sample):
        for host in hosts:
            assert host.slots > 0 and host.name[0] != "-" and not set(" '\"$*|\\\0") & set(f"{host.name}{host.user}")


def test_cluster_files(saved):
    sample = '[[partition]]\nname = "gpu"\ngpus_per_node = 4\ngpu_mem = "24G"\nmax_time = "1-00:00:00"\nmax_mem = 64\n'
    for partitions in results(lambda text: read_partitions.__wrapped__(saved(text)), sample):
        assert all(limit_of(one, "time") > 0 and limit_of(one, "mem") > 0 for one in partitions)


def test_mem_and_time():
    def options(**rqmt):
        return placement.resource_options(placement.checked(units.normalised(rqmt)), "--mem")

    for words in results(lambda text: options(mem=text), "4", "512M", "1.5G"):
        assert int(dict(word.split("=") for word in words)["--mem"].removesuffix("G")) > 0
    for words in results(lambda text: options(time=text), "1.5", "1:30:00"):
        assert int(dict(word.split("=") for word in words)["--time"]) > 0
    assert not any(map(math.isnan, results(units.hours, "inf:-inf:0", "1:2:3")))


def test_what_slurm_says():
    line = "\x1f".join(["7", "12", "RUNNING", "None", "a.run", "/lab", str(Tag("0f", 1000, ["abcdefgh"]))])
    entries = results(lambda text: control.parse_entries(text.split("\n"), None), line, refusal=())
    assert {entry.state for found in entries for entry in found} == {"running"}  # nothing garbled passes for ended
    states = results(lambda text: control.Accounting(answering(text)).states("7_1"), "7_1|TIMEOUT|a", refusal=())
    assert {"TIMEOUT"} in states
    limits = results(lambda text: control.partition_limits(answering(text)), "cpu* 7-00:00:00 64000", refusal=())
    assert all(one["mem"] >= 1 and one["time"] >= 0 for found in limits for one in found.values())

    def show(text):
        return text, control.show(answering(text), "7_1")

    shown = results(show, "JobState=RUNNING Restarts=1", refusal=())
    for text, job in shown:
        if job is not None:  # nothing is made up
            assert job.restarts in map(int, re.findall(r"Restarts=(\d+)", text)), text
            assert not job.is_running(1) or "JobState=RUNNING" in text, text
            assert not job.was_cancelled(1), text
    assert {job and job.is_running(1) for _, job in shown} == {True, False, None}


def test_what_grid_engine_says():
    job = "<JB_job_number>7</JB_job_number><state>qw</state><tasks>1-9:2,11</tasks>"
    listing = f"<job_info><job_list>{job}</job_list></job_info>"
    assert all(len(rows) < 10**4 for rows in results(qstat.parse_rows, listing, refusal=ElementTree.ParseError))
    details = "job_number: 7\ncwd: /lab\ncontext: uphill=uphill:0f:0:abcdefgh\nerror reason    1: no folder"
    assert any(results(lambda text: qstat.parse_details(text.split("\n")), details, refusal=()))

    def ending(text):
        return [qstat.termination_info(record, 60) for record in qstat.parse_records(text.split("\n")).values()]

    assert [{"out_of_memory": True}] in results(ending, "=====\njobnumber 7\nfailed 37\nru_wallclock 12s", refusal=())

    def site(text):
        asked = Site(answering(text))
        return asked.limits(), asked.resources(), asked.slots_per_host("mpi"), asked.largest_array()

    queue = "all.q@n1 BIP 0/0/16 0.1 lx-amd64\n\tqf:h_rt=1:00:00:00\n\tqf:h_vmem=64G"
    answers = results(site, queue, "allocation_rule 1\ncontrol_slaves TRUE\nmax_aj_tasks 75000", refusal=())
    assert all(largest > 0 for *_, largest in answers)


def recorded(name):
    with tarfile.open(DATA / "format-1/work.tar.gz") as archive:
        return [archive.extractfile(one).read().decode() for one in archive if one.name.endswith(name)][:3]


@pytest.mark.parametrize("kind", [records.Intent, records.Claim, records.Verdict], ids=lambda kind: kind.__name__)
def test_records_are_whole_or_absent(kind):
    def decode(text):
        return versioned_json.decode(text.encode(), kind.parse, "")

    samples = recorded(f"{kind.__name__.lower()}.1")
    assert {type(record) for record in results(decode, *samples, refusal=versioned_json.NewerFormat)} == {
        kind,
        type(None),
    }
    assert not any(decode(samples[0][:length]) for length in range(len(samples[0].rstrip())))


@pytest.mark.filterwarnings("ignore:invalid")  # Python's own remarks on a garbled literal
def test_the_originals_files_and_metrics(saved):
    for by_id in results(lambda text: literals.read_submit_log(saved(text)), *recorded("submit_log.run"), refusal=()):
        assert all(isinstance(task_id, int) and isinstance(by_id[task_id][0], dict) for task_id in by_id)
    usages = results(lambda text: literals.read_usage(saved(text)), *recorded("usage.run.1"), refusal=())
    assert all(isinstance(usage, dict) for usage in usages)
    lines = [{"step": 1, "time": 2.5, "values": {"loss": 0.5}}, {"rewind": 1}]
    sample = "\n".join(json.dumps({"format": 1, **line}) for line in lines)
    for curves in results(lambda text: metrics_file.curves(saved(text)), sample, refusal=versioned_json.NewerFormat):
        assert all(isinstance(point.value, float) for points in curves.values() for point in points)
