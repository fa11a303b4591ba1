"""A file server in memory, as seen through each host's caches.

A listing, and the answer that a name does not exist, may be a minute old. A name that another host has replaced or
removed may lead to the old file for some seconds. A change shows at once on the host that made it, and renews that
host's listing of the folder, but nothing else.
"""

import errno
import itertools
import os
import stat

from simulation.kernel import EPOCH

ROOT = "/simulated"
_LONGEST_MEMORY_OF_A_FILE_S = 3


def error(number, path):
    return OSError(number, os.strerror(number), path)


class Inode:
    __slots__ = ("ctime", "data", "kind", "mtime", "number")

    def __init__(self, number, kind, mtime, data):
        self.number, self.kind, self.mtime, self.data = number, kind, mtime, data  # a link's data is its target
        self.ctime = mtime

    def status(self):
        fields = (self.kind | 0o755, self.number, 1, 1, 0, 0, len(self.data), *[int(self.mtime)] * 3)
        return os.stat_result(fields, {"st_mtime": self.mtime, "st_ctime": self.ctime})


class Filesystem:
    def __init__(self, kernel):
        self.kernel = kernel
        self.full_until, self.lacks_inodes = 0.0, False  # otherwise an empty file still fits
        self.on_new_name = self.on_taken_name = None
        self._numbers = itertools.count(1)
        self.inodes = {ROOT: self._inode(stat.S_IFDIR), "": self._inode(stat.S_IFDIR)}
        self.folders = {ROOT: {}}  # the names in each, in order of creation

    def _inode(self, kind, data=b""):
        return Inode(next(self._numbers), kind, EPOCH + self.kernel.now, data)

    # What the server knows

    def put(self, host, path, data):
        """For what is simulated as a whole: a task's output, or the scheduler's."""
        if path.rpartition("/")[0] in self.folders:
            self._set(host, path, self._inode(stat.S_IFREG, data))

    def _set(self, host, path, inode):
        folder, _, name = path.rpartition("/")
        if inode is None:
            del self.inodes[path], self.folders[folder][name]
        else:
            self.inodes[path], self.folders[folder][name] = inode, None
            inode.ctime = EPOCH + self.kernel.now
        host.listings.pop(folder, None)
        host.lookups.pop(path, None)

    # What a host believes

    def _find(self, path):
        kernel, truth = self.kernel, self.inodes.get(path)
        host = kernel.process.host
        if not host.cache_s:
            return truth
        if self._remembers_absence(host, path.rpartition("/")[0]):
            return None
        expires, known = host.lookups.get(path, (0, None))
        if expires <= kernel.now:
            longest_s = host.cache_s if truth is None else _LONGEST_MEMORY_OF_A_FILE_S
            host.lookups[path] = (kernel.now + longest_s * kernel.random.random(), truth)
            return truth
        if known is not truth:
            kernel.count("fault: stale absence" if known is None else "fault: stale file", short(path))
        return known

    def _remembers_absence(self, host, path):
        expires, known = host.lookups.get(path, (0, None))
        return known is None and expires > self.kernel.now

    def _existing(self, path, follow=True):
        inode = self._find(path)
        if inode is None:
            raise error(errno.ENOENT, path)
        if follow and inode.kind == stat.S_IFLNK:
            return self._existing(os.path.normpath(os.path.join(os.path.dirname(path), inode.data)))
        return inode

    def _add(self, path, inode, replace=False):
        host, (folder, _, name) = self.kernel.process.host, path.rpartition("/")
        if folder not in self.folders or self._remembers_absence(host, folder):
            raise error(errno.ENOENT, path)
        if path in self.inodes and not replace:
            host.lookups.pop(path, None)
            self.on_taken_name(path)
            raise error(errno.EEXIST, path)
        if self.lacks_inodes and not replace:
            self._check_space(path)
        self._set(host, path, inode)
        if not name.startswith(".draft."):
            self.on_new_name(path, inode)
        return inode

    def _check_space(self, path):
        if self.kernel.now < self.full_until:
            self.kernel.process.is_harmed = True
            self.kernel.seen["path: a write finds the disk full"] += 1
            raise error(errno.ENOSPC, path)

    # Calls

    def listdir(self, path):
        kernel = self.kernel
        host = kernel.process.host
        if self._existing(path).kind != stat.S_IFDIR:
            raise error(errno.ENOTDIR, path)
        names = list(self.folders.get(path, ()))
        expires, known = host.listings.get(path, (0, None))
        if expires > kernel.now:
            if known != names:
                kernel.count("fault: stale listing", short(path))
            return list(known)
        if host.cache_s:
            host.listings[path] = (kernel.now + host.cache_s * kernel.random.random(), list(names))
        return names

    def stat(self, path, follow_symlinks=True):
        return self._existing(path, follow_symlinks).status()

    def lstat(self, path):
        return self.stat(path, follow_symlinks=False)

    def access(self, path, mode):
        return self._find(path) is not None

    def readlink(self, path):
        inode = self._existing(path, follow=False)
        if inode.kind != stat.S_IFLNK:
            raise error(errno.EINVAL, path)
        return inode.data

    def read(self, path):
        inode = self._existing(path)
        if inode.kind == stat.S_IFDIR:
            raise error(errno.EISDIR, path)
        return inode

    def create(self, path, flags):
        if flags & os.O_EXCL or path not in self.inodes:
            return self._add(path, self._inode(stat.S_IFREG))
        self.kernel.process.host.lookups.pop(path, None)
        if flags & os.O_TRUNC:
            self.inodes[path].data = b""
        return self.inodes[path]

    def write(self, path, inode, data):
        self._check_space(path)
        inode.data, inode.mtime = inode.data + data, EPOCH + self.kernel.now

    def mkdir(self, path, mode=0o777):
        self._add(path, self._inode(stat.S_IFDIR))
        self.folders[path] = {}

    def symlink(self, path, target):
        self._add(path, self._inode(stat.S_IFLNK, target))

    def link(self, path, source):
        self._add(path, self._on_server(source))

    def rename(self, path, source):
        if source in self.folders:
            raise NotImplementedError("The simulation cannot rename a folder.")
        self._add(path, self._on_server(source), replace=True)
        self._set(self.kernel.process.host, source, None)

    replace = rename

    def unlink(self, path):
        if self._on_server(path).kind == stat.S_IFDIR:
            raise error(errno.EISDIR, path)
        self._set(self.kernel.process.host, path, None)

    remove = unlink

    def rmdir(self, path):
        self._on_server(path)
        if self.folders[path]:
            raise error(errno.ENOTEMPTY, path)
        del self.folders[path]
        self._set(self.kernel.process.host, path, None)

    def _on_server(self, path):
        if path not in self.inodes:
            self.kernel.process.host.lookups.pop(path, None)
            raise error(errno.ENOENT, path)
        return self.inodes[path]


def short(path):
    return path.removeprefix(f"{ROOT}/").removeprefix("work/").removeprefix("simulation/recipe/Work.")
