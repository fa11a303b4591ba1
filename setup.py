"""Mounts the top-level folders engines/ and jobs/ inside the package. The rest is in pyproject.toml."""

import warnings

from setuptools import find_packages, setup

# It warns that a checkout can shadow the installed package. Here both are the same files.
warnings.filterwarnings("ignore", message="Editable installation")

MOUNTS = {"sisyphus": "sisyphus", "sisyphus.engines": "engines", "sisyphus.jobs": "jobs"}

packages = {
    name
    for package, folder in MOUNTS.items()
    for name in [package, *(f"{package}.{inner}" for inner in find_packages(folder))]
}
setup(packages=sorted(packages), package_dir=MOUNTS)
