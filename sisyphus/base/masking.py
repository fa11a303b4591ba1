"""The one rule for which names look secret, and how their values are hidden wherever they would be shown."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

_V = TypeVar("_V")

MASK = "***"

passed_names: set[str] = set()  # of the variables that any job passes on, whose values must reach no file

_SECRET = re.compile(
    r"(.*_)?(token|secret|jwt|credentials?|auth|apikey|(api|access|secret|private|license)_key)"
    r"|.*pass(word|wd|phrase)|sis_notify"
)
_SECRET_VARIABLE = re.compile(r"[A-Z0-9_]+_(KEY|PAT|PASS)")  # in lower case, such a name is mostly a key of a dict
_OF_A_VOCABULARY = re.compile(
    r"(.*_)?(bos|eos|sos|pad|unk|sep|cls|mask|blank|start|end|stop|special|first|last|next|per|image)_token"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")


@functools.lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    """Of a variable, an argument or an option. Its end decides, so HF_TOKEN_PATH and max_tokens do not."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_VARIABLE.fullmatch(name) or _SECRET.fullmatch(words)) and not _OF_A_VOCABULARY.fullmatch(words)


def masked(values: Mapping[str, _V]) -> dict[str, _V | str]:
    return {name: MASK if looks_secret(str(name)) else value for name, value in values.items()}


def masked_command(words: Iterable[str]) -> list[str]:
    """Hides the values in NAME=VALUE, --name=VALUE and --name VALUE."""
    shown: list[str] = []
    for word in words:
        name, is_assignment, _ = word.partition("=")
        option = shown[-1] if shown and shown[-1].startswith("-") and "=" not in shown[-1] else ""
        if looks_secret(option) and not word.startswith("-"):
            shown.append(MASK)
        else:
            shown.append(f"{name}={MASK}" if is_assignment and looks_secret(name) else masked_text(word))
    return shown


def masked_text(text: str) -> str:
    """Hides the values of a shell's assignments, as in a batch script."""
    parts, position = [], 0
    for name in _ASSIGNMENT.finditer(text):
        if name.start() >= position and looks_secret(name[1]) and (value := _SHELL_WORD.match(text, name.end())):
            if not any(map(str.isalnum, value[0])):  # a script that blanks a secret should be seen to do so
                continue
            parts += [text[position : name.end()], MASK]
            position = value.end()
    return "".join([*parts, text[position:]])


# A name, and the text that it is given: NAME = "...", "name": "...", env["NAME"] = "...", set_env("NAME", "...").
# In a diff, the text may follow on the next line.
_GIVEN_TEXT = (
    r"""(?<![\w.-])([\w.-]+)(?=((?:["']?\]?(?:: *[\w| ]+?)? *[=:]|["'],)[ (]*(?:\n[-+ ] *)?(?:\w+=)?[bfr]?)"""
    r"""("{3}[^"]*"{3}|"[^"\n]*"|'[^'\n]*'))"""
)
_GIVEN_WORD = r"""(?<![\w.-])(-{0,2}[\w.][\w.-]*)(?=( *= *|: +| +)([^\s'"=-](?:(?!; )[^\s'"])*))"""
_IN_A_URL_OR_HEADER = r"""(?<=://)[^\s/@'"]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"""
_SHORTEST_KNOWN = 8  # a shorter value would be found in any text


def secret_values() -> list[str]:
    """Of this process's variables."""
    return [value for name, value in os.environ.items() if name in passed_names or looks_secret(name)]


def masked_values(text: str, known: Iterable[str]) -> str:
    for value in sorted((one for one in known if len(one) >= _SHORTEST_KNOWN), key=len, reverse=True):
        text = text.replace(value, MASK)
    return text


def masked_source(text: str, known: Iterable[str] = (), is_python: bool = False) -> str:
    """For code, configuration, a diff or a shell's line. The `known` values are hidden wherever they stand."""
    text = masked_values(text, known)
    spans = [found.span() for found in re.finditer(_IN_A_URL_OR_HEADER, text)]
    for found in re.finditer(_GIVEN_TEXT, text):
        if looks_secret(found[1]):
            spans.append((found.start(3) + 1, found.end(3) - 1))
    for found in re.finditer(_GIVEN_WORD, text):
        is_option, is_assignment = found[1].startswith("--"), bool(found[2].strip())
        is_literal = not is_python or (found[1].isupper() and found[2] == "=")  # else a bare word is an expression
        if looks_secret(found[1]) and (is_option or (is_assignment and is_literal)):
            spans.append(found.span(3))
    parts, position = [], 0
    for start, end in sorted(spans):
        if position <= start < end:
            parts += [text[position:start], MASK]
        position = max(position, end) if start < end else position
    return "".join([*parts, text[position:]])
