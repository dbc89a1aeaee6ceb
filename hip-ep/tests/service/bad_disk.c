// Preloaded into a process, this spoils the disk below each folder in BAD_DISK_FOLDERS, which colons separate.
// BAD_DISK is `full`, `read-only`, or `fatal`, where the process is killed halfway through its first write.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is(const char *mode, const char *path) {
  if (strcmp(getenv("BAD_DISK"), mode)) return 0;
  for (const char *folder = getenv("BAD_DISK_FOLDERS");; folder++) {
    size_t length = strcspn(folder, ":");
    if (!strncmp(path, folder, length)) return 1;
    if (!*(folder += length)) return 0;
  }
}

static int fail(int error) { return errno = error, -1; }

ssize_t write(int file, const void *bytes, size_t count) {
  char link[32], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) < 0) path[0] = 0;
  if (is("full", path)) return fail(ENOSPC);
  ssize_t written = syscall(SYS_write, file, bytes, is("fatal", path) ? count / 2 : count);
  if (is("fatal", path)) raise(SIGKILL);
  return written;
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if (flags & (O_WRONLY | O_RDWR) && is("read-only", path)) return fail(EROFS);
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));

int mkdir(const char *path, mode_t mode) {
  return is("read-only", path) && access(path, F_OK) ? fail(EROFS) : syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}
