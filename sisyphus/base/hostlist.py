"""Expands the compressed host lists of schedulers, without calling their commands."""

import itertools
import re

from sisyphus.base.errors import BadValue, excerpt
from sisyphus.base.units import LONGEST_HOST_NAME, MOST_HOSTS

_HOST = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_REPEAT = re.compile(r"(\d{1,6})(?:\(x(\d{1,6})\))?")


class TooLarge(BadValue):
    pass


def expand_hosts(text: str) -> list[str]:
    """`n[08-10],gpu3` gives n08, n09, n10 and gpu3, in that order."""
    patterns = _HOST.findall(text)
    if not patterns or ",".join(patterns) != text:
        raise _unreadable(text)
    hosts: list[str] = []
    for pattern in patterns:
        parts = re.split(r"\[([^\]]*)\]", pattern)  # plain text and bracket contents in turn
        choices: list[list[str]] = []
        count, length = 1, 0
        for index, part in enumerate(parts):
            choices.append(_numbers(part, text) if index % 2 else [part])
            count, length = count * len(choices[-1]), length + len(choices[-1][-1])
            _check_size(len(hosts) + count, text)
            if length > LONGEST_HOST_NAME:
                raise TooLarge(f"{excerpt(text)} names hosts of more than {LONGEST_HOST_NAME} characters. Check it.")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def named_hosts(value: object, subject: str) -> list[str]:
    """From a list, or from a string such as "n[1-3],gpu1"."""
    patterns = [value] if isinstance(value, str) else value or []
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(one, str) for one in patterns):
        raise BadValue(f'{subject}={value!r} names no hosts. Give a list of names, or a string such as "n[1-3],gpu1".')
    return [host for one in patterns for word in one.split() for host in expand_hosts(word.strip(","))]


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` gives 2, 2, 2 and 1."""
    counts: list[int] = []
    for match in map(_REPEAT.fullmatch, text.split(",")):
        if match is None:
            raise BadValue(f"{excerpt(text)} is not a list of counts per node. It should look like 2(x3),1.")
        _check_size(len(counts) + int(match[2] or 1), text)
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for match in map(_RANGE.fullmatch, ranges.split(",")):
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise _unreadable(text)
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_size(len(numbers) + len(span), text)
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _unreadable(text: str) -> BadValue:
    return BadValue(f"{excerpt(text)} is not a list of hosts. It should look like n[08-10],gpu3.")


def _check_size(size: int, text: str) -> None:
    if size > MOST_HOSTS:
        raise TooLarge(f"{excerpt(text)} names more than {MOST_HOSTS} hosts. Check its ranges.")
