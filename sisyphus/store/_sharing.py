"""What to say when a colleague's folder keeps this user out."""

import os
import shlex

from sisyphus._process import user_name


def why_unwritable(folder: str) -> str:
    """With the remedy. Empty unless it, or the folder in which it would be made, is another user's and closed."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder) or "."
    try:
        owner = os.stat(folder).st_uid
    except OSError:
        return ""
    if owner == os.getuid() or os.access(folder, os.W_OK):
        return ""
    return (
        f"{os.path.relpath(folder)} belongs to {user_name(owner)}, and you may not write to it. "
        f"To share it, they need `umask 002` and: chmod -R g+w {shlex.quote(folder)}"
    )
