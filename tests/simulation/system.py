"""Puts the simulation in the place of the operating system, for good. Outside a simulated process nothing changes."""

import builtins
import contextlib
import io
import itertools
import logging
import os
import select
import shutil
import stat
import sys
import tarfile
import threading
import time
from types import SimpleNamespace

from greenlet import getcurrent

import sisyphus.engine
from simulation.filesystem import ROOT, short
from simulation.kernel import EPOCH
from sisyphus import global_settings as gs
from sisyphus.base import filesystem, notices
from sisyphus.base.process import _pid_space, host_name
from sisyphus.base.process import _start_time as real_start_time
from sisyphus.engines.batch import queue

world = None  # the one that is running

_READS = ("listdir", "stat", "lstat", "access", "readlink")
_CHANGES = ("mkdir", "unlink", "remove", "rmdir")
_CHANGES_OF_THE_SECOND_PATH = ("link", "symlink", "rename", "replace")
_NOT_SIMULATED = ("utime", "chmod", "truncate", "statvfs")
_READ_WEIGHT, _WRITE_WEIGHT, _LINK_WEIGHT = 0.3, 2, 10  # faults seek out the calls that matter
_NAMES_OF_A_NEW_JOB = 9

_real_glance = filesystem.glance
_open_files = {}
_descriptors = itertools.count(1 << 20)


def enter(new_world):
    global world
    world = new_world
    world.kernel.on_switch = _switch_to
    _open_files.clear()
    notices._shown.clear()
    queue.may_share_work_dir.cache_clear()  # or a seed would depend on those before it


def _switch_to(process):
    """What a real process keeps in its modules."""
    os.environ = process.env  # noqa: B003
    gs.active_engine = sisyphus.engine._engine = process.engine


def replace_everywhere(original, replacement):
    """In every module of the product, under whatever name it was imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sisyphus."):
            vars(module).update({key: replacement for key, value in vars(module).items() if value is original})


def _is_inside():
    return world is not None and world.kernel.process is not None


def _divert(owner, name, simulated):
    real = getattr(owner, name)

    def diverted(*args, **kwargs):
        is_inside = world is not None and world.kernel.process is not None
        return (simulated if is_inside else real)(*args, **kwargs)

    setattr(owner, name, diverted)


def _simulated_path(path):
    if isinstance(path, int) or not _is_inside():
        return None
    path = os.fspath(path)
    if path.startswith("/") and not path.startswith(ROOT):
        return None
    return os.path.normpath(os.path.join(ROOT, path))


def _call(verb, weight, path, *args, **kwargs):
    kernel, result = world.kernel, ""
    mishap = kernel.call(weight, verb, path)
    try:
        return getattr(world.files, verb)(path, *args, **kwargs)
    except OSError as error:
        result = f": {error.strerror}"
        raise
    finally:
        if kernel.trace is not None and (world.traces_reads or (weight > _READ_WEIGHT and "/.draft." not in path)):
            kernel.note(f"{verb} {short(path)}{result}")
        if mishap is not None:
            mishap()


def _divert_by_path(name, simulated, position=0):
    real = getattr(os, name)

    def diverted(*args, **kwargs):
        path = _simulated_path(args[position]) if len(args) > position else None
        if path is None:
            return real(*args, **kwargs)
        return simulated(path, *args[:position], *args[position + 1 :], **kwargs)

    setattr(os, name, diverted)


class _File:
    """Open for appending, or for reading what it held at that moment."""

    def __init__(self, path, flags):
        self.name, self._pending = path, []
        if flags & os.O_CREAT:
            self.inode = _call("create", _WRITE_WEIGHT, path, flags)
        else:
            self.inode = _call("read", _READ_WEIGHT, path)
        self.content = io.BytesIO(self.inode.data)
        self._descriptor = next(_descriptors)
        _open_files[self._descriptor] = self

    def fileno(self):
        return self._descriptor

    def tell(self):
        return len(self.inode.data) + sum(map(len, self._pending))

    def write(self, data):
        self._pending.append(data.encode() if isinstance(data, str) else bytes(data))
        return len(data)

    def write_through(self, data):
        self.write(data)
        self.flush()
        return len(data)

    def flush(self):
        data, self._pending = b"".join(self._pending), []
        if data:
            _call("write", _WRITE_WEIGHT, self.name, self.inode, data)

    def close(self):
        _open_files.pop(self._descriptor, None)
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _scan(path):
    return contextlib.nullcontext(SimpleNamespace(name=name) for name in os.listdir(path))


def _glance(folder, most=filesystem.CROWDED):
    """In some seeds, the folder of a job that has run stands for that of a large array."""
    is_of_job = folder.count(".") == 1 and "uphill" not in folder
    if world.has_crowded_folders and is_of_job and most == filesystem.CROWDED:
        most = _NAMES_OF_A_NEW_JOB
    return _real_glance(folder, most)


def _install_files():
    for names, weight in ((_READS, _READ_WEIGHT), (_CHANGES, _WRITE_WEIGHT)):
        for name in names:
            _divert_by_path(name, lambda *args, name=name, weight=weight, **kw: _call(name, weight, *args, **kw))
    for name in _CHANGES_OF_THE_SECOND_PATH:
        weight = _LINK_WEIGHT if name == "link" else _WRITE_WEIGHT
        resolve = str if name == "symlink" else _simulated_path
        _divert_by_path(name, lambda to, source, n=name, w=weight, r=resolve: _call(n, w, to, r(source)), position=1)
    for name in _NOT_SIMULATED:
        _divert_by_path(name, lambda *_, name=name, **__: world.kernel.fail("the simulation", f"it lacks os.{name}"))
    _divert_by_path("scandir", _scan)
    _divert_by_path("open", lambda path, flags, mode=0: _File(path, flags).fileno())
    by_descriptor = {
        "close": _File.close,
        "write": _File.write_through,
        "fsync": _File.flush,
        "read": lambda file, size: file.content.read(size),
        "fstat": lambda file: file.inode.status(),
    }
    for name, method in by_descriptor.items():
        _divert_by_descriptor(name, method)
    builtins.open = tarfile.bltn_open = _open
    _divert(shutil, "rmtree", _remove_tree)
    _divert(os, "getcwd", lambda: ROOT)


def _divert_by_descriptor(name, method):
    real = getattr(os, name)
    setattr(os, name, lambda fd, *args: method(_open_files[fd], *args) if fd in _open_files else real(fd, *args))


def _open(file, mode="r", *args, **kwargs):
    if file in _open_files:
        return _open_files[file]
    if (path := _simulated_path(file)) is None:
        return io.open(file, mode, *args, **kwargs)  # noqa: UP020
    if "r" not in mode:
        return _File(path, os.O_CREAT | os.O_EXCL * ("x" in mode) | os.O_TRUNC * ("w" in mode))
    data = _call("read", _READ_WEIGHT, path).data
    return io.BytesIO(data) if "b" in mode else io.StringIO(data.decode())


def _remove_tree(path):
    for name in os.listdir(path):
        (_remove_tree if stat.S_ISDIR(os.lstat(f"{path}/{name}").st_mode) else os.unlink)(f"{path}/{name}")
    os.rmdir(path)


class _Thread:
    def __init__(self, target, args=(), **_):
        self._body = lambda: target(*args)
        self._is_alive, self._joiner = False, None

    def start(self):
        self._is_alive = True
        world.kernel.start_thread(world.kernel.process, self._run)

    def _run(self):
        with world.watching_for_exceptions():
            self._body()
        self._is_alive = False
        if self._joiner is not None:
            world.kernel.resume(self._joiner, world.kernel.now)

    def is_alive(self):
        return self._is_alive

    def join(self, timeout=None):
        if self._is_alive:
            self._joiner = getcurrent()
            world.kernel.sleep(1e6 if timeout is None else timeout)
            self._joiner = None


def _sleep(seconds):
    world.kernel.sleep(seconds)


def _random_bytes(count):
    return world.kernel.random_bytes(count)


def _select(readable, writable, broken, timeout_s):
    world.kernel.listen(world.kernel.to_tick(timeout_s))
    return [], [], []


def _start_time(pid):
    process = world.kernel.processes.get(pid)
    return 1 if process is not None and process.host is world.kernel.process.host else None


def _log(message, *args, **_):
    if world.kernel.trace is not None:
        world.kernel.note(f"says: {message % args if args else message}".replace("\n", " | "))


def install():
    _install_files()
    _divert(time, "monotonic", lambda: world.kernel.read_clock() + world.kernel.process.host.uptime_s)
    _divert(time, "time", lambda: world.kernel.read_clock() + EPOCH + world.kernel.process.host.skew_s)
    _divert(time, "strftime", lambda *_: "some time")
    _divert(time, "sleep", _sleep)
    _divert(select, "select", _select)
    _divert(threading, "Thread", _Thread)
    _divert(os, "urandom", _random_bytes)
    _divert(os, "getpid", lambda: world.kernel.process.pid)
    for name in ("info", "warning", "error"):
        _divert(logging, name, _log)
    logging.disable()
    replace_everywhere(_real_glance, _glance)
    replace_everywhere(host_name, lambda: world.kernel.process.host.name)
    replace_everywhere(_pid_space, lambda: "")
    replace_everywhere(real_start_time, _start_time)


@contextlib.contextmanager
def environment(variables):
    before, os.environ = os.environ, variables
    try:
        yield
    finally:
        os.environ = before  # noqa: B003
