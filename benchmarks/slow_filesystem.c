/* For LD_PRELOAD on 64-bit Linux: delays and counts the metadata calls below one folder. See slow_filesystem.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* As in slow_filesystem.py. */
enum kind { STAT, OPEN, LIST, READLINK, MKDIR, LINK, RENAME, REMOVE, SETATTR, KINDS };

/* A file that all processes map, so that counts survive a kill and can be read at any time. */
static struct {
    long first_pid;
    long of_first[KINDS];
    long of_others[KINDS];
} *counts;

static char root[PATH_MAX], log_name[PATH_MAX];
static long delay_ns;

/* Our own calls go straight to the kernel, or they would come back here. */
__attribute__((constructor)) static void start(void) {
    const char *folder = getenv("SLOW_FS_ROOT"), *file = getenv("SLOW_FS_COUNTS");
    const char *delay = getenv("SLOW_FS_DELAY_NS"), *log = getenv("SLOW_FS_LOG");
    int fd = folder && file && delay ? syscall(SYS_openat, AT_FDCWD, file, O_RDWR) : -1;
    if (fd < 0) return;
    void *mapped = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (mapped == MAP_FAILED) return;
    snprintf(root, sizeof root, "%s", folder);
    snprintf(log_name, sizeof log_name, "%s", log ? log : "");
    delay_ns = atol(delay);
    counts = mapped;
    __sync_bool_compare_and_swap(&counts->first_pid, 0, getpid());
}

static void make_absolute(int folder_fd, const char *path, char *result, size_t size) {
    char folder[PATH_MAX] = "", link[32];
    if (path[0] != '/' && folder_fd == AT_FDCWD) {
        syscall(SYS_getcwd, folder, sizeof folder);
    } else if (path[0] != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder_fd);
        syscall(SYS_readlinkat, AT_FDCWD, link, folder, sizeof folder - 1);
    }
    snprintf(result, size, "%s%s%s", folder, folder[0] ? "/" : "", path);
}

static void write_log(const char *function, const char *path) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int fd = syscall(SYS_openat, AT_FDCWD, log_name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(fd, "%ld.%06ld %d %s .%s\n", now.tv_sec, now.tv_nsec / 1000, getpid(), function, path);
    close(fd);
}

static void slow_down(enum kind kind, const char *function, int folder_fd, const char *path) {
    /* No path means an open file, whose attributes an NFS client has at hand. */
    if (!counts || !path || !path[0]) return;
    int outer_errno = errno;
    char absolute[2 * PATH_MAX];
    size_t length = strlen(root);
    make_absolute(folder_fd, path, absolute, sizeof absolute);
    if (strncmp(absolute, root, length) == 0 && (absolute[length] == '/' || !absolute[length])) {
        __sync_fetch_and_add((getpid() == counts->first_pid ? counts->of_first : counts->of_others) + kind, 1);
        if (log_name[0]) write_log(function, absolute + length);
        struct timespec left = {delay_ns / 1000000000, delay_ns % 1000000000};
        while (delay_ns && nanosleep(&left, &left) && errno == EINTR) continue;
    }
    errno = outer_errno;
}

/* Each of these functions takes at most five integers or pointers, which travel in registers. So one signature fits. */
#define WRAP(name, kind, folder_fd, path) \
    long slow_##name(long a, long b, long c, long d, long e) __asm__(#name); \
    long slow_##name(long a, long b, long c, long d, long e) { \
        static long (*real)(long, ...); \
        if (!real) real = dlsym(RTLD_NEXT, #name); \
        slow_down(kind, #name, folder_fd, (const char *)path); \
        return real(a, b, c, d, e); \
    }
#define BY_PATH(name, kind) WRAP(name, kind, AT_FDCWD, a)
#define IN_FOLDER(name, kind) WRAP(name, kind, a, b)

BY_PATH(stat, STAT) BY_PATH(stat64, STAT) BY_PATH(lstat, STAT) BY_PATH(lstat64, STAT)
BY_PATH(access, STAT) BY_PATH(statvfs, STAT) BY_PATH(statvfs64, STAT) BY_PATH(chdir, STAT)
IN_FOLDER(fstatat, STAT) IN_FOLDER(fstatat64, STAT) IN_FOLDER(statx, STAT) IN_FOLDER(faccessat, STAT)
/* Programs built for glibc 2.32 or older call these instead. */
WRAP(__xstat, STAT, AT_FDCWD, b) WRAP(__xstat64, STAT, AT_FDCWD, b)
WRAP(__lxstat, STAT, AT_FDCWD, b) WRAP(__lxstat64, STAT, AT_FDCWD, b)
WRAP(__fxstatat, STAT, b, c) WRAP(__fxstatat64, STAT, b, c)

BY_PATH(open, OPEN) BY_PATH(open64, OPEN) BY_PATH(__open_2, OPEN) BY_PATH(__open64_2, OPEN)
BY_PATH(creat, OPEN) BY_PATH(creat64, OPEN) BY_PATH(fopen, OPEN) BY_PATH(fopen64, OPEN)
IN_FOLDER(openat, OPEN) IN_FOLDER(openat64, OPEN) IN_FOLDER(__openat_2, OPEN) IN_FOLDER(__openat64_2, OPEN)

BY_PATH(opendir, LIST) WRAP(fdopendir, LIST, a, ".")
BY_PATH(readlink, READLINK) IN_FOLDER(readlinkat, READLINK)
BY_PATH(mkdir, MKDIR) IN_FOLDER(mkdirat, MKDIR)
WRAP(link, LINK, AT_FDCWD, b) WRAP(linkat, LINK, c, d) WRAP(symlink, LINK, AT_FDCWD, b) WRAP(symlinkat, LINK, b, c)
BY_PATH(rename, RENAME) IN_FOLDER(renameat, RENAME) IN_FOLDER(renameat2, RENAME)
BY_PATH(unlink, REMOVE) BY_PATH(rmdir, REMOVE) BY_PATH(remove, REMOVE) IN_FOLDER(unlinkat, REMOVE)
BY_PATH(chmod, SETATTR) BY_PATH(chown, SETATTR) BY_PATH(truncate, SETATTR) BY_PATH(truncate64, SETATTR)
BY_PATH(utime, SETATTR) BY_PATH(utimes, SETATTR)
IN_FOLDER(fchmodat, SETATTR) IN_FOLDER(fchownat, SETATTR) IN_FOLDER(utimensat, SETATTR)
