"""A command at a real terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest

from support.harness import SIS, wait_until


class Terminal:
    def __init__(self, setup, command, term):
        self._screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 30, 100, 0, 0))
        os.set_blocking(self._screen, False)
        self._received = b""
        self.process = subprocess.Popen(
            command,
            cwd=setup.path,
            env={"PATH": os.environ["PATH"], "TERM": term, "LANG": "C.UTF-8"},
            stdin=device,
            stdout=device,
            stderr=device,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # noqa: PLW1509
        )
        os.close(device)

    @property
    def raw(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._screen, 65536):
                self._received += data
        return self._received.decode(errors="replace")

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def wait(self):
        wait_until(lambda: self.raw is not None and self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        if self._screen is not None:
            os.close(self._screen)
            self._screen = None


@pytest.fixture
def terminal(setup, request):
    def start(command=(SIS, "manager", "-r"), term="xterm"):
        started = Terminal(setup, command, term)
        request.addfinalizer(started.close)
        return started

    return start
