"""A glimpse of an output. Nothing is unpickled, and no link is followed: it might lead out of the setup."""

import os
import stat

from sisyphus.base.wording import readable_size
from sisyphus.job_path import AbstractPath
from sisyphus.model.job_parts import folder_of
from sisyphus.ui.web import frame as f
from sisyphus.ui.web.html import Html, tag


def content(path: AbstractPath, longest: int) -> Html:
    """The text of a job's short file, and else what it is."""
    file = path.get_path()
    try:
        status = os.lstat(file)
        if not stat.S_ISREG(status.st_mode):
            return f.dim("folder" if stat.S_ISDIR(status.st_mode) else "link")
        is_own = path.creator is not None and is_inside(file, folder_of(path.creator).path)
        if is_own and 0 < status.st_size <= longest:
            with open(file, encoding="utf-8") as text:
                return tag("code.value", text.read(longest).strip())
    except PermissionError:
        return f.dim("not readable")
    except OSError:
        return f.dim("not written")
    except UnicodeDecodeError:
        pass
    return f.dim(f"{status.st_size} bytes" if status.st_size < 1000 else readable_size(status.st_size))


def is_inside(file: str, folder: str) -> bool:
    return os.path.realpath(file).startswith(os.path.realpath(folder) + os.sep)
