# Bytes that were read ahead, in few requests, for the batches to come. They are only a cache: a batch checks
# them like any others, and reads by itself what is not there.

ctypedef struct Extent:
    uint32_t file
    uint32_t step   # The first step that needs it.
    uint64_t offset
    uint64_t size

EXTENT = np.dtype([("file", "<u4"), ("step", "<u4"), ("offset", "<u8"), ("size", "<u8")])

# Wanted bytes with no gap in them. A request reads one or more pieces, and the gaps between those.
ctypedef struct Piece:
    uint32_t file
    uint32_t request
    uint64_t offset
    uint64_t at     # Where it is kept. It ends where the next one is kept.


cdef inline int append_extent(
    Vec* extents, uint32_t file, uint32_t step, uint64_t offset, uint64_t size
) except -1 nogil:
    cdef Extent* extent = <Extent*>vec_extend(extents, sizeof(Extent))
    extent.file, extent.step, extent.offset, extent.size = file, step, offset, size
    return 0


cdef inline int append_piece(
    Vec* pieces, uint32_t file, size_t request, uint64_t offset, uint64_t at
) except -1 nogil:
    cdef Piece* piece = <Piece*>vec_extend(pieces, sizeof(Piece))
    piece.file, piece.request, piece.offset, piece.at = file, <uint32_t>request, offset, at
    return 0


@cython.final
cdef class Prefetched:
    """Merges sorted extents into `requests`, and keeps the `size` bytes that are wanted of those.

    Neighbours share a request across a gap of up to `gaps[file]`, until it has `limits[file]` bytes.
    """

    cdef Buffer pieces, ready
    cdef size_t count
    cdef Borrowed memory
    cdef readonly object requests
    cdef readonly uint64_t size

    def __cinit__(self, extents, const int64_t[::1] gaps not None, const int64_t[::1] limits not None):
        cdef Borrowed held = borrow(extents)
        cdef Buffer requests = Buffer()
        self.pieces, self.ready = Buffer(), Buffer()
        if held.span.n // sizeof(Extent) >> 32 or gaps.shape[0] != limits.shape[0]:
            raise ValueError("there are too many extents, or not a gap and a limit for each file")
        with nogil:
            self.merge(<const Extent*>held.span.p, held.span.n // sizeof(Extent), gaps, limits, &requests.vec)
        self.requests = requests.array(EXTENT)
        memset(vec_extend(&self.ready.vec, len(self.requests) * sizeof(int)), 0, self.ready.vec.n)

    cdef int merge(
        self, const Extent* extents, size_t count, const int64_t[::1] gaps, const int64_t[::1] limits,
        Vec* out,
    ) except -1 nogil:
        cdef Extent* request = NULL
        cdef Extent extent
        cdef uint64_t end = 0, stop
        cdef size_t i
        cdef bint joins
        for i in range(count):
            extent = extents[i]
            stop = extent.offset + extent.size
            if extent.file >= gaps.shape[0] or (extent.offset | extent.size | self.size) >> 61:
                index_fault()
            joins = i > 0 and extent.file == request.file
            if (joins and extent.offset < extents[i - 1].offset) or (i > 0 and extent.file < request.file):
                with gil:
                    raise ValueError("the extents are not sorted")
            if joins and extent.offset >= end:
                joins = extent.offset - end <= <uint64_t>gaps[extent.file]
                joins &= stop - request.offset <= <uint64_t>limits[extent.file]
            if not joins:
                append_extent(out, extent.file, extent.step, extent.offset, 0)
                request = <Extent*>(out.p + out.n) - 1
            if not joins or extent.offset > end:
                end = extent.offset
                append_piece(&self.pieces.vec, extent.file, out.n // sizeof(Extent) - 1, end, self.size)
                self.count += 1
            if stop > end:
                self.size += stop - end
                end = stop
            request.size, request.step = end - request.offset, min(request.step, extent.step)
        return append_piece(&self.pieces.vec, 0, 0, 0, self.size)

    cdef inline const Piece* last_before(self, uint64_t file, uint64_t offset) noexcept nogil:
        """Return the last piece that starts at or before a place, or else the first."""
        cdef const Piece* low = <const Piece*>self.pieces.vec.p
        cdef const Piece* middle
        cdef size_t left = self.count, half
        while left > 1:
            half = left // 2
            middle = low + half
            low += half * ((middle.file < file) | ((middle.file == file) & (middle.offset <= offset)))
            left -= half
        return low

    cdef inline const Piece* holding(self, uint64_t file, uint64_t offset, uint64_t size) noexcept nogil:
        cdef const Piece* piece = self.last_before(file, offset)
        if not self.count or piece.file != file:
            return NULL
        return piece if range_inside(offset - piece.offset, size, piece[1].at - piece.at) else NULL

    cdef inline const uint8_t* view(self, uint64_t file, uint64_t offset, uint64_t size) noexcept nogil:
        """Return the address of a range, or NULL unless it has been read."""
        cdef const Piece* piece = self.holding(file, offset, size)
        if piece == NULL or not load_acquire(<int*>self.ready.vec.p + piece.request):
            return NULL
        return self.memory.span.p + piece.at + (offset - piece.offset)

    def keep_in(self, memory):
        """Take the memory for the wanted bytes. Call it once, before any request is read."""
        cdef Borrowed held = borrow(memory, PyBUF_WRITABLE)
        if self.memory is not None or held.span.n < self.size:
            raise ValueError("the memory is too small, or has been given already")
        self.memory = held

    def find(self, uint64_t file, uint64_t offset, uint64_t size):
        """Return where a range belongs in the memory, or -1 unless all of it is wanted."""
        cdef const Piece* piece = self.holding(file, offset, size)
        return -1 if piece == NULL else <int64_t>(piece.at + (offset - piece.offset))

    def fill(self, uint64_t file, uint64_t offset, data):
        """Keep what is wanted of some bytes of a file."""
        cdef Borrowed held = borrow(data)
        cdef const Piece* piece = self.last_before(file, offset)
        cdef const Piece* last = <const Piece*>self.pieces.vec.p + self.count
        cdef uint64_t end = offset + held.span.n, start, stop
        if self.memory is None or offset >> 61:
            raise ValueError("there is no memory, or no such offset")
        with nogil:
            while piece < last and (piece.file < file or (piece.file == file and piece.offset < end)):
                start, stop = max(offset, piece.offset), min(end, piece.offset + piece[1].at - piece.at)
                if piece.file == file and start < stop:
                    memcpy(
                        <uint8_t*>self.memory.span.p + piece.at + (start - piece.offset),
                        held.span.p + (start - offset),
                        stop - start,
                    )
                piece += 1

    def finish(self, size_t request):
        """Let batches use the bytes of a request."""
        if self.memory is None or request >= self.ready.vec.n // sizeof(int):
            raise ValueError("there is no memory, or no such request")
        store_release(<int*>self.ready.vec.p + request, 1)


@cython.final
cdef class IoCounter:
    """Adds up the requests and bytes of the reads that are made for one reader, on any thread."""

    cdef readonly int64_t requests, bytes, used

    def __cinit__(self, int64_t requests=0, int64_t size=0, int64_t used=0):
        self.requests, self.bytes, self.used = requests, size, used

    def __reduce__(self):
        return IoCounter, (self.requests, self.bytes, self.used)

    cpdef add(self, int64_t requests, int64_t size, int64_t used=0):
        with cython.critical_section(self):
            self.requests += requests
            self.bytes += size
            self.used += used


@cython.final
cdef class BatchReads:
    """What was read ahead for one batch, and the `IoCounter`, if any, for what the batch reads and uses.

    `first_files` has, for each Shards, the number that its first file has in the `prefetched`.
    """

    cdef list prefetched
    cdef dict first_files
    cdef public IoCounter counter

    def __cinit__(self, list prefetched not None, dict first_files not None):
        self.prefetched, self.first_files = prefetched, first_files

    def extract(self, extents, memory):
        """Copy those of the extents that were read ahead into `memory`, end to end, and return them."""
        cdef Borrowed held = borrow(extents), out = borrow(memory, PyBUF_WRITABLE)
        cdef Buffer found = Buffer(), sources = Buffer()
        cdef Prefetched prefetched
        cdef const uint8_t* source
        cdef Extent extent
        cdef size_t i, at = 0, size
        owners = tuple(self.prefetched)
        for i in range(held.span.n // sizeof(Extent)):
            memcpy(&extent, held.span.p + i * sizeof(Extent), sizeof(Extent))
            for prefetched in owners:
                if prefetched is None:
                    continue
                source = prefetched.view(extent.file, extent.offset, extent.size)
                if source != NULL:
                    append_extent(&found.vec, extent.file, 0, extent.offset, extent.size)
                    vec_append64(&sources.vec, <uintptr_t>source)
                    at += extent.size
                    break
        if at > out.span.n:
            raise ValueError("the memory is too small")
        with nogil:
            at = 0
            for i in range(sources.vec.n // 8):
                size = (<Extent*>found.vec.p)[i].size
                memcpy(<uint8_t*>out.span.p + at, <void*><uintptr_t>load64(sources.vec.p + 8 * i), size)
                at += size
        return found.array(EXTENT)
