"""Builds a container image from this machine's own files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support.ordinary_users import open_above

# What wheels such as torch's and numpy's take for granted.
EXPECTED_BY_WHEELS = ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")


def build_image(folder, name, exports=""):
    """It has a shell, the libraries that this Python needs, the program `which-image`, and the variable FROM_IMAGE."""
    root = folder / f"{name}.root"
    libraries = Path("/lib", sysconfig.get_config_var("MULTIARCH"))
    programs = ["/bin/sh", "/usr/bin/env", *(libraries / one for one in EXPECTED_BY_WHEELS)]
    python = [os.path.realpath(sys.executable), *Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")]
    needed = subprocess.run(["ldd", *programs, *python], text=True, stdout=subprocess.PIPE).stdout
    for file in {*programs, *re.findall(r"(/\S+) \(0x", needed)}:
        (root / Path(file).parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / Path(file).relative_to("/"))
    if sys.base_prefix in ("/usr", "/usr/local"):  # a system's Python is not bound, so the image must have it
        shutil.copytree(sysconfig.get_path("stdlib"), f"{root}{sysconfig.get_path('stdlib')}", dirs_exist_ok=True)
        for file in Path(sys.base_prefix, "bin").glob("python3*"):
            (root / file.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / file.relative_to("/"))
    texts = {
        "opt/tools/which-image": f"#!/bin/sh\necho {name}\n",
        ".singularity.d/env/90-environment.sh": f"export FROM_IMAGE={name}\nexport PATH=/opt/tools:$PATH\n{exports}",
        "etc/passwd": "",
        "etc/group": "",
    }
    for file, text in texts.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text)
        (root / file).chmod(0o755)
    quick = "--mksquashfs-args=-noI -noD -noF -processors 1"
    subprocess.run(["apptainer", "--silent", "build", quick, folder / f"{name}.sif", root], check=True)
    open_above(folder / f"{name}.sif")
    return folder / f"{name}.sif"


PYXIS = """
[ "$1" != --help ] || { echo "  --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"; exit; }
for word; do
    shift
    case $word in --container-*) echo "$word" >>"$FLAGS/options" ;; *) set -- "$@" "$word" ;; esac
done
exec "$REAL" "$@"
"""
