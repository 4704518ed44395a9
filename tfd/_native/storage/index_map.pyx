# A mapped index file whose blocks are checked against their CRCs the first time they are used.

cdef extern from "storage/guard.h" nogil:
    ctypedef struct Region:
        uint8_t* base
        size_t size

    enum: REGION_LIMIT
    size_t page_size
    void kernel_lock()
    void kernel_unlock()
    void guard_init()
    void guard_install()
    void guard_arm()
    Region* region_map(int fd, size_t size, int limit)
    void region_unmap(Region* region)
    bint region_faulted(Region* region)
    void region_prefer_huge_pages(Region* region)
    void region_will_need(Region* region, size_t offset, size_t size)

guard_init()

cdef enum:
    BLOCK_SHIFT = 12
    BLOCK_SIZE = 1 << 12

INDEX_BLOCK = BLOCK_SIZE


class IndexFault(Exception):
    """The index file is damaged."""


cdef int index_fault() except -1 nogil:
    with gil:
        raise IndexFault("a block of the index fails its checksum")


cdef int raise_errno(int number, path) except -1:
    raise OSError(number, os.strerror(number), path)


@cython.final
cdef class IndexMap:
    """Maps `size` bytes of a file. The first `body` of them are covered by the block CRCs that follow.

    With `body` = 0 the whole file is trusted, for an index that is still being written.
    """

    cdef Region* region
    cdef const uint8_t* base
    cdef readonly uint64_t body
    cdef uint8_t* checked   # One bit a block, in memory shared with forked workers. NULL if trusted.
    cdef size_t checked_size
    cdef uint64_t trailer   # The last two blocks' CRCs, which cover the digest of the whole content.

    def __cinit__(self, int fd, uint64_t size, uint64_t body=0, bint random=False):
        cdef uint64_t blocks = (body + BLOCK_SIZE - 1) >> BLOCK_SHIFT
        cdef void* bits
        if body > size or 4 * blocks > size - body or size < 16:
            raise IndexFault("the index is cut short")
        self.region = region_map(fd, size, REGION_LIMIT)
        if self.region == NULL:
            raise_errno(errno, None)
        guard_install()
        self.base = self.region.base
        self.body = body or size
        if random:
            madvise(self.region.base, size, MADV_RANDOM)
        else:
            region_prefer_huge_pages(self.region)
        if body:
            self.checked_size = blocks // 8 + 1
            bits = mmap(NULL, self.checked_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)
            if bits == MAP_FAILED:
                raise MemoryError()
            self.checked = <uint8_t*>bits
            self.trailer = load64(self.base + size - 16)

    def __dealloc__(self):
        if self.region != NULL:
            region_unmap(self.region)
        if self.checked != NULL:
            munmap(self.checked, self.checked_size)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.region.base, self.body, True, flags)

    cdef int check_block(self, uint64_t block) except -1 nogil:
        cdef uint64_t start = block << BLOCK_SHIFT
        cdef uint32_t crc = tfd_crc32c(0, self.base + start, min(<uint64_t>BLOCK_SIZE, self.body - start))
        if crc != load32(self.base + self.body + 4 * block):
            index_fault()
        bit_set(self.checked, block)
        return 0

    cdef inline const uint8_t* at(self, uint64_t offset, uint64_t size) except NULL nogil:
        """Return the address of a range, after checking its bounds and its blocks' CRCs."""
        cdef uint64_t block
        if not range_inside(offset, size, self.body):
            index_fault()
        if self.checked != NULL and size:
            for block in range(offset >> BLOCK_SHIFT, ((offset + size - 1) >> BLOCK_SHIFT) + 1):
                if not bit_test(self.checked, block):
                    self.check_block(block)
        return self.base + offset

    cdef inline int check_unchanged(self) except -1 nogil:
        """Raise IndexFault if the file has been truncated or overwritten. Call it after reading."""
        if self.checked != NULL:
            touch(self.base + self.region.size - 1)
            if load64(self.base + self.region.size - 16) != self.trailer or region_faulted(self.region):
                index_fault()
        return 0

    def check(self, uint64_t offset, uint64_t size):
        """Raise IndexFault unless this range is inside the file and undamaged."""
        guard_arm()
        with nogil:
            self.at(offset, size)
            self.check_unchanged()


def block_checksums(data):
    """Return the CRC-32C of each block of `data`."""
    cdef Borrowed held = borrow(data)
    cdef Buffer crcs = Buffer()
    cdef size_t at = 0
    with nogil:
        while at < held.span.n:
            store32(
                vec_extend(&crcs.vec, 4),
                tfd_crc32c(0, held.span.p + at, min(<size_t>BLOCK_SIZE, held.span.n - at)),
            )
            at += BLOCK_SIZE
    return crcs.array(np.uint32)
