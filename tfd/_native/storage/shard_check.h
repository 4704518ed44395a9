/* Tells whether an open file is still the one that was indexed. */
#ifndef TFD_SHARD_CHECK_H
#define TFD_SHARD_CHECK_H

#include <sys/stat.h>

#include "base/crc32c.h"
#include "storage/guard.h"
#include "base/platform.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum { FINGERPRINT_BYTES = 32 << 10 };

/* The size and fingerprint are the index's. The inode, unless 0, and mtime are those at the dataset's open. */
typedef struct {
    uint64_t size, fingerprint, inode, mtime;
} Expected;

/* The functions below return 0, an errno value, or this if the file is shorter or is another file. */
enum { READ_CHANGED = -1 };

static int pread_fully(int fd, uint8_t *out, uint64_t offset, uint64_t size) {
    while (size) {
        ssize_t got = pread(fd, out, size < 1u << 30 ? size : 1u << 30, (off_t)offset);
        if (got == 0) return READ_CHANGED;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return errno;
        out += got;
        offset += got;
        size -= got;
    }
    return 0;
}

static int check_range_crc(int fd, uint64_t offset, size_t size, uint32_t wanted) {
    uint8_t buffer[FINGERPRINT_BYTES];
    int error = pread_fully(fd, buffer, offset, size);
    return error ? error : tfd_crc32c(0, buffer, size) == wanted ? 0 : READ_CHANGED;
}

/* Checks that a file is the expected one. `verified` caches the ctime and inode of the last file that was,
 * so that its head and tail are read again only after a change. */
static int check_file(int fd, const Expected *expected, uint64_t *verified) {
    struct stat status;
    if (fstat(fd, &status) != 0) return errno;
    if ((uint64_t)status.st_size != expected->size) return READ_CHANGED;
    uint64_t state = (nanoseconds(status.st_ctim) ^ (uint64_t)status.st_ino * 0x9E3779B97F4A7C15u) | 1;
    if (state == __atomic_load_n(verified, __ATOMIC_RELAXED)) return 0;
    /* `touch` changes only the mtime, and `rsync -a` only the inode. */
    if (expected->inode && status.st_ino != expected->inode && nanoseconds(status.st_mtim) != expected->mtime)
        return READ_CHANGED;
    size_t size = expected->size < FINGERPRINT_BYTES ? expected->size : FINGERPRINT_BYTES;
    int error = check_range_crc(fd, 0, size, (uint32_t)(expected->fingerprint >> 32));
    if (!error) error = check_range_crc(fd, expected->size - size, size, (uint32_t)expected->fingerprint);
    if (!error) __atomic_store_n(verified, state, __ATOMIC_RELAXED);
    return error;
}

/* A mapping would show a file that is truncated and written again, as `cp` and `tar` do, with no fault. But
 * truncating also drops a mapping's private pages, so a mark in a private copy of the last page shows it.
 * Other systems than Linux keep that page, and there the shared one is touched so that truncation faults. */
#define REGION_MARK 0x6B72616D20646674u

static inline uint8_t *region_last_page(const Region *region) {
    return region->base + ((region->size - 1) & ~(page_size - 1));
}

static int region_mark(Region *region, int fd) {
#ifdef __linux__
    uint8_t *page = region_last_page(region);
    int flags = MAP_PRIVATE | MAP_FIXED, access = PROT_READ | PROT_WRITE;
    if (mmap(page, page_size, access, flags, fd, page - region->base) == MAP_FAILED) return 0;
    guard_arm();
    store64(page, REGION_MARK);
#endif
    return 1;
}

static inline int region_is_marked(const Region *region) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    uint64_t found = *(const volatile uint64_t *)region_last_page(region);
#ifdef __linux__
    return found == REGION_MARK;
#else
    return (void)found, 1;
#endif
}

#endif
