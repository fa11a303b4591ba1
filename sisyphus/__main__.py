"""The `sis` command. It also runs as a script, which is how workers start when no `sis` is at hand."""

import os
import signal
import sys

__all__ = ["main"]


def main() -> None:
    try:
        from sisyphus.cli.main import run
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    if not __package__:
        # As a script we have the package's own folder on the path, where job.py would shadow a user's module.
        package = os.path.dirname(os.path.realpath(__file__))
        sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != package]
        sys.path.append(os.path.dirname(package))
    main()
