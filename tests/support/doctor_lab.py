"""Reads what `sis doctor` prints."""

import json

from support.harness import Setup


def findings(setup: Setup, *arguments, status=0, **options):
    output = setup.sis("--log_level", 40, "doctor", "--json", *arguments, status=status, **options)
    return [f"{one['area']} {one['level']}: {one['text']} {one['remedy']}" for one in json.loads(output)["checks"]]


def has(found, start, part):
    return any(line.startswith(start) and part in line for line in found)
