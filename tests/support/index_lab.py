"""Runs a reading command, and tells whether it has loaded the config."""

import os
import re
import subprocess
import time
from typing import NamedTuple

import pytest

from support.harness import SIS

LOADING = "the config is loading"
ANNOUNCE = f"print({LOADING!r})\n"  # for a config's py()


@pytest.fixture(autouse=True)
def noon(monkeypatch):
    """An index is good only until midnight."""
    monkeypatch.setenv("TZ", f"NOON{time.gmtime().tm_hour - 12:+}")


class Answer(NamedTuple):
    out: str
    messages: list[str]  # the warnings and errors
    status: int
    has_loaded: bool
    debug: str


def ask(setup, *arguments, env=None, command=(SIS,)):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SIS_", "CUDA_VISIBLE"))}
    variables = inherited | {"PYTHONDONTWRITEBYTECODE": "1"} | setup.env | (env or {})
    words = [*command, "--log_level", "10", *arguments]
    done = subprocess.run(words, cwd=setup.path, env=variables, input="", capture_output=True, text=True, timeout=300)
    messages = re.findall(r"\] ((?:WARNING|ERROR): .*)", done.stderr)
    return Answer(done.stdout, messages, done.returncode, LOADING in done.stderr, done.stderr)


def from_index(setup, *arguments, **options):
    answer = ask(setup, *arguments, **options)
    assert not answer.has_loaded and answer.status == 0, answer.debug
    return answer


def from_config(setup, *arguments, **options):
    answer = ask(setup, *arguments, **options)
    assert answer.has_loaded and answer.status == 0, answer.debug
    return answer


def agreed(setup, command, *arguments):
    """The answer as a user gets it, which must be that of a fresh load."""
    usual, fresh = ask(setup, command, *arguments), ask(setup, command, "--reload", *arguments)
    assert fresh.has_loaded, fresh.debug
    assert (usual.out, sorted(usual.messages), usual.status) == (fresh.out, sorted(fresh.messages), fresh.status), (
        f"{command} {arguments}:\n{usual.debug}"
    )
    return usual


def index_of(setup):
    (file,) = (setup / "work/.uphill/index").iterdir()
    return file
