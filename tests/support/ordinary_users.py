"""Runs `sis` as other users than root, who may not be able to read the tests' own Python or checkout."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import tabulate

import sisyphus

# Debian's idle accounts, which exist on every host of the test bed.
OWNER, COLLEAGUE, GROUP = "games", "man", "users"


@functools.cache
def public_sis(with_torch=False):
    """A copy of Uphill that everyone can run, on Debian's Python. For torch, that must have the tests' version."""
    home = Path(tempfile.mkdtemp(prefix="uphill-public.", dir="/tmp"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    python = home / "bin/python"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/python3*/site-packages")
    if with_torch:
        unwanted = shutil.ignore_patterns("__editable__*", "ray")
        shutil.copytree(Path(psutil.__file__).parents[1], packages, ignore=unwanted, dirs_exist_ok=True)
    for package in (sisyphus, psutil, tabulate):
        folder = Path(package.__file__).parent
        shutil.copytree(
            folder, packages / folder.name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    subprocess.run([python, "-m", "compileall", "-q", packages / "sisyphus"], check=True)
    sis = home / "bin/sis"
    sis.write_text(f"#!{python}\nimport sys\nfrom sisyphus.__main__ import main\nsys.exit(main())\n")
    sis.chmod(0o755)
    subprocess.run(["chmod", "-R", "a+rX", home], check=True)
    return str(sis)


def as_user(user, umask="002"):
    """What goes in front of a command. Only root can start it."""
    switch = ["setpriv", "--reuid", user, "--regid", GROUP, "--clear-groups"]
    login = ["env", "HOME=/nonexistent", f"USER={user}", f"LOGNAME={user}"]
    return [*switch, *login, "sh", "-c", f'umask {umask} && exec "$@"', "sh"]


def sis_as(user, umask="002", with_torch=False):
    """For the `command` of Setup.sis() and its like."""
    return [*as_user(user, umask), public_sis(with_torch)]


def open_above(*folders):
    """Lets everyone pass through the folders above these in /tmp."""
    for parent in {parent for folder in folders for parent in folder.parents}:
        if parent.is_relative_to("/tmp") and parent != Path("/tmp"):
            parent.chmod(parent.stat().st_mode | 0o011)


def share(folder):
    """Gives a setup to the group, as a team would."""
    open_above(folder)
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            shutil.chown(path, OWNER, GROUP)
            os.chmod(path, path.stat().st_mode | (0o2070 if path.is_dir() else 0o060))
