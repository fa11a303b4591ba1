"""Whose code a file is."""

import os

from sisyphus.base.errors import is_installed, is_local_source, is_standard_library


def test_only_pythons_own_folders_for_packages_hold_installed_code():
    library = os.path.dirname(os.__file__)
    for path in (f"{library}/site-packages", f"{library}/site-packages/a.py", "/usr/lib/python3/dist-packages/a/b.py"):
        assert is_installed(path) and not is_standard_library(path) and not is_local_source(path)
    assert is_standard_library(os.__file__) and not is_installed(os.__file__)
    assert is_local_source("/home/me/speech-packages/setup/config.py") and is_local_source(f"{library}-mine/a.py")
