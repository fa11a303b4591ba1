"""Writes the lines that checker.py reads. As a script, it is the work of a detached task."""

import json
import os
import sys
import time

_BEAT_S = 0.05


def testify(file, **line):
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, json.dumps(line | {"time": round(time.time(), 3)}).encode() + b"\n")
    os.close(descriptor)


def markers(folder, task):
    """What says that this task id has succeeded."""
    return sorted({"finished", "finished.tar.gz", f"finished.{task.partition('.')[2]}"} & set(os.listdir(folder)))


def work(file, run, seconds):
    """A run that is killed logs no end, so its beats tell how long it lived."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        testify(file, event="beat", **run)
        time.sleep(_BEAT_S)


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
