# Byte ranges of a dataset's files, by mapping or by pread, from any thread.
#
# Files open on first use. A mapping lasts as long as its Shards object, which every read holds a
# reference to. Descriptors come from one process-wide pool, least recently used out first.
#
# A TFRecord record is verified by its CRC. A tar member's data has none, so a tar file is compared with
# what is `expected` of it: when it is mapped, and after each pread.

cdef extern from "storage/shard_check.h" nogil:
    ctypedef struct Expected:
        pass

    int pread_fully(int fd, uint8_t* out, uint64_t offset, uint64_t size)
    int check_file(int fd, const Expected* expected, uint64_t* verified)
    bint region_mark(Region* region, int fd)
    bint region_is_marked(const Region* region)

cdef enum:
    SHARD_UNOPENED = 0
    SHARD_MAPPED = 1
    SHARD_DESCRIPTOR = 2
    SHARD_EXTERNAL = 3      # Compressed or remote: Python reads it.
    INDEX_REGIONS = 4096    # Mappings that shards leave for indexes.

ctypedef struct Quota:
    size_t used
    size_t limit

cdef struct Shard:
    int state
    int fd
    size_t pins
    const char* path
    const Expected* expected
    uint64_t verified
    Region* region
    Quota* quota
    Shard* newer
    Shard* older

# The pool: a ring through `pool_ring`, guarded by kernel_lock.
cdef Shard pool_ring
cdef size_t pool_used = 0
pool_ring.newer = pool_ring.older = &pool_ring


cdef size_t pool_limit() noexcept nogil:
    cdef rlimit limits
    if getrlimit(RLIMIT_NOFILE, &limits) != 0:
        return 64
    return max(<size_t>1, min(<size_t>limits.rlim_cur // 3, <size_t>16384))


def descriptor_limit():
    """Return how many descriptors all readers together keep open: a third of the process's limit."""
    return pool_limit()


cdef inline void pool_unlink(Shard* shard) noexcept nogil:
    shard.newer.older = shard.older
    shard.older.newer = shard.newer


cdef inline void pool_link(Shard* shard) noexcept nogil:
    shard.newer = &pool_ring
    shard.older = pool_ring.older
    shard.older.newer = shard
    pool_ring.older = shard


cdef int pool_remove(Shard* shard) noexcept nogil:
    """Take a shard's descriptor out of the pool, for the caller to close once it has unlocked."""
    global pool_used
    cdef int fd = shard.fd
    pool_unlink(shard)
    shard.fd = -1
    shard.quota.used -= 1
    pool_used -= 1
    return fd


cdef bint pool_evict(Quota* quota, size_t limit) noexcept nogil:
    """Close one idle descriptor if the pool is at `limit`, or `quota` is used up."""
    cdef int fd = -1
    cdef Shard* shard
    cdef bint own
    kernel_lock()
    own = quota != NULL and quota.used >= quota.limit
    if own or pool_used >= limit:
        shard = pool_ring.newer
        while shard != &pool_ring and (shard.pins or (own and shard.quota != quota)):
            shard = shard.newer
        if shard != &pool_ring:
            fd = pool_remove(shard)
    kernel_unlock()
    if fd >= 0:
        c_close(fd)
    return fd >= 0


cdef int shard_open(Shard* shard) noexcept nogil:
    """Open a shard. Returns the descriptor, or minus errno."""
    cdef int fd, error
    while True:
        fd = c_open(shard.path, O_RDONLY | O_CLOEXEC)
        if fd >= 0:
            return fd
        error = errno
        if error != EINTR and not ((error == EMFILE or error == ENFILE) and pool_evict(NULL, 0)):
            return -error


cdef int shard_pin(Shard* shard) noexcept nogil:
    """Return a descriptor that stays open until `shard_unpin`, or minus errno."""
    global pool_used
    cdef int fd, spare = -1
    cdef size_t limit
    kernel_lock()
    if shard.fd < 0:
        kernel_unlock()
        limit = pool_limit()
        while pool_evict(shard.quota, limit):
            pass
        spare = shard_open(shard)
        if spare < 0:
            return spare
        kernel_lock()
    if shard.fd < 0:
        shard.fd, spare = spare, -1
        shard.quota.used += 1
        pool_used += 1
    else:
        pool_unlink(shard)
    pool_link(shard)
    shard.pins += 1
    fd = shard.fd
    kernel_unlock()
    if spare >= 0:
        c_close(spare)
    return fd


cdef inline void shard_unpin(Shard* shard) noexcept nogil:
    kernel_lock()
    shard.pins -= 1
    kernel_unlock()


cdef void shard_map(Shard* shard) noexcept nogil:
    """Map a shard, or fall back to pread. One that will not open is left for pread to report."""
    cdef struct_stat status
    cdef Region* region = NULL
    cdef int fd = shard_open(shard)
    if fd < 0:
        return
    if fstat(fd, &status) == 0 and status.st_size > 0:
        region = region_map(fd, status.st_size, REGION_LIMIT - INDEX_REGIONS)
    if region != NULL and shard.expected != NULL and not (
        region_mark(region, fd) and check_file(fd, shard.expected, &shard.verified) == 0
    ):
        region_unmap(region)
        region = NULL
    c_close(fd)
    if region != NULL:
        madvise(region.base, region.size, MADV_RANDOM)
    kernel_lock()
    if shard.state == SHARD_UNOPENED:
        shard.region, region = region, NULL
        store_release(&shard.state, SHARD_DESCRIPTOR if shard.region == NULL else SHARD_MAPPED)
    kernel_unlock()
    if region != NULL:
        region_unmap(region)


cdef inline const uint8_t* shard_view(Shard* shard, uint64_t offset, uint64_t size) noexcept nogil:
    """Return the address of a range, or NULL if it must be read. Check `shard_intact` after using it."""
    cdef int state = load_acquire(&shard.state)
    if state == SHARD_UNOPENED:
        shard_map(shard)
        state = load_acquire(&shard.state)
    if state != SHARD_MAPPED or not range_inside(offset, size, shard.region.size):
        return NULL
    return shard.region.base + offset if shard_intact(shard) else NULL


cdef inline bint shard_intact(Shard* shard) noexcept nogil:
    return not region_faulted(shard.region)


cdef inline const uint8_t* shard_view_strict(Shard* shard, uint64_t offset, uint64_t size) noexcept nogil:
    """Do `shard_view` for bytes that no checksum covers. Check `shard_view_valid` after using it.

    Truncation leaves zeros in the file's new last page, and faults only beyond it. So the old last page is
    left to pread, and `shard_view_valid` reads it.
    """
    cdef const uint8_t* view = shard_view(shard, offset, size)
    if view == NULL or offset + size > (shard.region.size - 1) & ~(page_size - 1):
        return NULL
    return view


cdef inline bint shard_view_valid(Shard* shard) noexcept nogil:
    return (region_is_marked(shard.region) or shard.expected == NULL) and shard_intact(shard)


cdef int shard_pread(Shard* shard, uint8_t* out, uint64_t offset, uint64_t size) noexcept nogil:
    """Read a range and check the file. Returns 0, an errno value, or a negative number if it has changed."""
    cdef int error, fd = shard_pin(shard)
    if fd < 0:
        return -fd
    error = pread_fully(fd, out, offset, size)
    if not error and shard.expected != NULL:
        error = check_file(fd, shard.expected, &shard.verified)
    shard_unpin(shard)
    return error


cdef void shard_will_need(Shard* shard, uint64_t offset, uint64_t size) noexcept nogil:
    """Start reading a range from the disk without waiting for it."""
    cdef int fd
    if shard_view(shard, offset, size) != NULL:
        region_will_need(shard.region, offset, size)
    elif shard.state != SHARD_EXTERNAL:
        fd = shard_pin(shard)
        if fd >= 0:
            file_will_need(fd, offset, size)
            shard_unpin(shard)


cdef inline bint came_from_disk(uint64_t nanoseconds, uint64_t size) noexcept nogil:
    """Guess from a read's duration that it missed the page cache. A system call would double its cost."""
    return nanoseconds > 20000 + size // 2


@cython.final
cdef class Shards:
    """A dataset's files. Where a path is None, `external` supplies the bytes: one range by
    `read(file, offset, size, counter)`, or an array of extents by `read_many`. `expected` has a row for
    each tar file: its size, fingerprint, inode and mtime.
    """

    cdef Shard* shards
    cdef size_t count
    cdef Quota quota
    cdef tuple paths
    cdef object external
    cdef const uint64_t[:, ::1] expected
    cdef int cold   # For how many more large reads to assume a cold cache.
    cdef int reads

    def __cinit__(self, paths, bint mapped, size_t descriptors, external=None, expected=None):
        cdef Py_ssize_t i
        self.paths = tuple(paths)
        self.external = external
        self.expected = expected
        if expected is not None and (self.expected.shape[0], self.expected.shape[1]) != (len(self.paths), 4):
            raise ValueError("expected needs a row of four numbers for each path")
        self.quota.limit = max(descriptors, <size_t>1)
        self.cold = 1
        self.shards = <Shard*>allocate_zeros(len(self.paths), sizeof(Shard))
        for i in range(len(self.paths)):
            self.shards[i].fd = -1
            self.shards[i].quota = &self.quota
            self.count += 1
            if self.paths[i] is None:
                self.shards[i].state = SHARD_EXTERNAL
            else:
                self.shards[i].path = PyBytes_AS_STRING(<bytes?>self.paths[i])
                self.shards[i].state = SHARD_UNOPENED if mapped else SHARD_DESCRIPTOR
                if expected is not None:
                    self.shards[i].expected = <const Expected*>&self.expected[i, 0]

    def __dealloc__(self):
        cdef size_t i
        cdef int fd
        for i in range(self.count):
            kernel_lock()
            fd = pool_remove(&self.shards[i]) if self.shards[i].fd >= 0 else -1
            kernel_unlock()
            if fd >= 0:
                c_close(fd)
            if self.shards[i].region != NULL:
                region_unmap(self.shards[i].region)
        free(self.shards)

    cdef inline Shard* get(self, uint64_t file) except NULL nogil:
        if file >= self.count:
            index_fault()
        return &self.shards[file]

    cdef inline void prefetch(self, uint64_t file, uint64_t offset, uint64_t size) noexcept nogil:
        cdef uintptr_t address
        if file < self.count and load_acquire(&self.shards[file].state) == SHARD_MAPPED:
            address = <uintptr_t>self.shards[file].region.base + offset
            prefetch_span(span_at(<const uint8_t*>address, size), size)

    cdef inline bint should_time_read(self) noexcept nogil:
        """Return whether to time a short read: always while the cache is cold, and else one in 16."""
        cdef int count = load_acquire(&self.reads)
        store_release(&self.reads, (count + 1) & 15)
        return count == 0 or load_acquire(&self.cold)

    cdef inline uint64_t begin_large_read(self, Shard* shard, uint64_t offset, uint64_t size) noexcept nogil:
        """Start timing a read, and request all of it if the cache is cold: page faults are half as fast."""
        cdef uint64_t began = now_ns()
        if load_acquire(&self.cold):
            region_will_need(shard.region, offset, size)
        return began

    cdef inline void end_large_read(self, uint64_t began, uint64_t size) noexcept nogil:
        cdef int cold = load_acquire(&self.cold)
        if came_from_disk(now_ns() - began, size):
            store_release(&self.cold, 32)
        elif cold:
            store_release(&self.cold, cold - 1)

    cdef int read(self, uint64_t file, uint8_t* out, uint64_t offset, uint64_t size) except -1 nogil:
        """Fill `out` without the mapping. Returns 0 if the file has changed. Call without the GIL."""
        cdef Shard* shard = self.get(file)
        cdef int error
        if shard.state == SHARD_EXTERNAL:
            with gil:
                return self.read_external(file, out, offset, size, None)
        error = shard_pread(shard, out, offset, size)
        if error > 0:
            with gil:
                raise_errno(error, os.fsdecode(self.paths[file]))
        return error == 0

    cdef int read_external(
        self, uint64_t file, uint8_t* out, uint64_t offset, uint64_t size, counter
    ) except -1:
        cdef Borrowed held = borrow(self.external.read(file, offset, size, counter))
        if held.span.n != size:
            return 0
        if size:
            memcpy(out, held.span.p, size)
        return 1

    def read_into(self, uint64_t file, uint64_t offset, buffer):
        """Fill a buffer without the mapping. Returns False if the file ends first, or has changed."""
        cdef Borrowed held = borrow(buffer, PyBUF_WRITABLE)
        cdef bint complete
        with nogil:
            complete = self.read(file, <uint8_t*>held.span.p, offset, held.span.n)
        return complete

    def is_cached(self, uint64_t file, uint64_t offset):
        """Guess whether a byte of a local file is in the page cache, from the time that reading it takes."""
        cdef Shard* shard = self.get(file)
        cdef uint64_t took = 0
        cdef uint8_t byte
        cdef int fd
        with nogil:
            fd = -1 if shard.state == SHARD_EXTERNAL else shard_pin(shard)
            if fd >= 0:
                took = now_ns()
                pread_fully(fd, &byte, offset, 1)
                took = now_ns() - took
                shard_unpin(shard)
        return not came_from_disk(took, 0)

    def open(self, uint64_t file):
        """Open a file now, so that forked workers inherit it."""
        cdef Shard* shard = self.get(file)
        cdef uint8_t nothing
        with nogil:
            if shard.state != SHARD_EXTERNAL and shard_view(shard, 0, 0) == NULL:
                self.read(file, &nothing, 0, 0)
