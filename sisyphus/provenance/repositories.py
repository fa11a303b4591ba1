"""Asks git for the commit and the uncommitted changes of the repositories that hold some code."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping

from sisyphus import global_settings as gs
from sisyphus.base import masking, settings_files
from sisyphus.store.run_records import Git, Repository

_TIMEOUT_S = 10
_LONGEST_DIFF = 1 << 20
_PLAIN_DIFF = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--src-prefix=a/", "--dst-prefix=b/")
_BINARY = re.compile(r"^Binary files ", re.MULTILINE)
_HOLDS_SECRETS = re.compile(r"settings.*\.py|\.env.*|\.netrc|.*\.(env|pem|key)|.*(secret|credential).*", re.IGNORECASE)


def git_state(files: Collection[str], secrets: Collection[str], env: Mapping[str, str]) -> Git:
    """Of the setup's repository and those of `files`. Those of `files` that git does not know count as new."""
    real = sorted(set(map(os.path.realpath, files)))
    roots = {folder: root_of(folder) for folder in {os.path.realpath(gs.BASE_DIR), *map(os.path.dirname, real)}}
    found = []
    for root in sorted(set(filter(None, roots.values()))):
        inside = [os.path.relpath(file, root) for file in real if roots[os.path.dirname(file)] == root]
        found.append(_state_of(root, inside, secrets, env))
    return Git(found)


def root_of(folder: str) -> str | None:
    while not os.path.exists(f"{folder}/.git"):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def _state_of(root: str, files: list[str], secrets: Collection[str], env: Mapping[str, str]) -> Repository:
    setup = os.path.realpath(gs.BASE_DIR)
    name = os.path.relpath(root, setup) if f"{root}/".startswith(f"{setup}/") else root
    commit = None
    try:
        commit = _git(root, env, "rev-parse", "--revs-only", "HEAD").strip() or None
        if commit is None:
            return Repository(name, None, error="it has no commit yet")
        changes = list(_by_file(_git(root, env, "diff", *_PLAIN_DIFF, commit, "--")))
        unknown = _git(root, env, "ls-files", "-z", "--others", "--exclude-standard", "--", *files) if files else ""
        changes += [(file, _as_new(root, file)) for file in unknown.split("\0") if file]
    except subprocess.CalledProcessError as error:
        return Repository(name, commit, error=error.stderr.decode(errors="replace").partition("\n")[0])
    except subprocess.TimeoutExpired:
        return Repository(name, commit, error=f"git did not answer within {_TIMEOUT_S} s")
    except OSError as error:
        return Repository(name, commit, error=f"{error.filename}: {error.strerror}")
    settings = {os.path.realpath(os.path.join(gs.BASE_DIR, file)) for file in settings_files.sources}
    diff, left_out = "", []
    for file, change in changes:
        if _HOLDS_SECRETS.fullmatch(os.path.basename(file)) or os.path.join(root, file) in settings:
            left_out.append(f"{file} (it may hold secrets)")
        elif _BINARY.search(change):  # for which `git apply` would refuse the whole diff
            left_out.append(f"{file} (it is binary)")
        elif len(diff) + len(change) > _LONGEST_DIFF:
            left_out.append(f"{file} (the diff would be too long)")
        else:
            diff += masking.masked_source(change, secrets, is_python=file.endswith(".py"))
    return Repository(name, commit, diff, left_out)


def _git(root: str, env: Mapping[str, str], *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.quotePath=false", "-C", root]
    done = subprocess.run(
        [*command, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=True
    )
    return done.stdout.decode(errors="replace")


def _by_file(diff: str) -> Iterator[tuple[str, str]]:
    for change in filter(None, re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE)):
        names = change.partition("\n")[0].removeprefix("diff --git ")  # twice the same
        yield names[: len(names) // 2].strip('"').removeprefix("a/"), change


def _as_new(root: str, file: str) -> str:
    """As git would show it after `git add`, which we must not run in a user's repository."""
    with open(os.path.join(root, file), "rb") as source:
        *lines, rest = source.read(_LONGEST_DIFF).decode(errors="replace").split("\n")
    body = "".join(f"+{line}\n" for line in lines) + (f"+{rest}\n\\ No newline at end of file\n" if rest else "")
    hunk = f"--- /dev/null\n+++ b/{file}\n@@ -0,0 +1,{len(lines) + bool(rest)} @@\n{body}" if body else ""
    return f"diff --git a/{file} b/{file}\nnew file mode 100644\n{hunk}"
