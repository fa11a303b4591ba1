"""What to say when a colleague's folder keeps this user out."""

import os

from sisyphus._errors import describe_unwritable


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
    return f"{describe_unwritable(folder)}, and to use `umask 002`."
