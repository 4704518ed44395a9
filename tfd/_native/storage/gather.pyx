# Copies many ranges of a dataset's files into one buffer. Ranges in the page cache are prefetched into the
# CPU's cache. Once one comes from the disk, all the others are requested at once.

ctypedef struct Range:
    uint64_t file
    uint64_t offset
    uint64_t size
    uint64_t at         # Where it goes in the buffer.
    uint64_t crc_start  # The CRC covers the bytes from here to the last four. 0 for no CRC.
    uint32_t crc
    uint32_t complete

cdef enum:
    LARGE_FRAME = 16384
    PREFETCH_DISTANCE = 8
    # One early line starts the walk of the page table, on which all of a range's prefetches would queue.
    PAGE_DISTANCE = 32


cdef inline bint is_timing_sample(size_t i) noexcept nogil:
    return i < 4 or i % 32 == 0


cdef inline void range_crc(Range* item, const uint8_t* copied) noexcept nogil:
    if item.crc_start:
        item.crc = tfd_crc32c(0, copied + item.crc_start, item.size - item.crc_start - 4)


cdef inline void range_copy(Range* item, uint8_t* out, const uint8_t* source) noexcept nogil:
    cdef uint64_t inner = item.size - item.crc_start - 4
    if item.crc_start and item.size >= LARGE_FRAME:
        memcpy(out, source, item.crc_start)
        item.crc = tfd_crc32c_copy(0, out + item.crc_start, source + item.crc_start, inner)
        memcpy(out + item.size - 4, source + item.size - 4, 4)
    else:
        memcpy(out, source, item.size)
        range_crc(item, out)


cdef int gather_one(Shards shards, Range* item, uint8_t* out) except -1 nogil:
    cdef Shard* shard = shards.get(item.file)
    cdef const uint8_t* source = shard_view_strict(shard, item.offset, item.size)
    if source != NULL:
        range_copy(item, out, source)
        item.complete = shard_view_valid(shard)
    if not item.complete:
        item.complete = shards.read(item.file, out, item.offset, item.size)
        range_crc(item, out)
    return 0


cdef int advise_ranges(Shards shards, const Range* ranges, size_t count) except -1 nogil:
    """Start reading ranges from the disk, with one request for those that are adjacent."""
    cdef size_t i = 0, first
    cdef uint64_t end
    while i < count:
        first, end = i, ranges[i].offset + ranges[i].size
        i += 1
        while i < count and ranges[i].file == ranges[first].file and ranges[i].offset == end:
            end += ranges[i].size
            i += 1
        shard_will_need(shards.get(ranges[first].file), ranges[first].offset, end - ranges[first].offset)
    return 0


cdef int gather_local(
    PyObject** owners, size_t step, Range* ranges, size_t count, uint8_t* out, uint64_t* read
) except -1 nogil:
    """Copy what is left of local files, counting ranges and bytes in `read`. Returns whether more is left.

    Range `i` is in the Shards `owners[i * step]`. With several owners, it stops at a range that is not local.
    """
    cdef size_t i, j
    cdef uint64_t began
    cdef bint advised = False, external = False
    for i in range(min(count, <size_t>PREFETCH_DISTANCE)):
        (<Shards>owners[i * step]).prefetch(
            ranges[i].file, ranges[i].offset, min(ranges[i].size, <uint64_t>512)
        )
    for i in range(count):
        j = i + PAGE_DISTANCE
        if j < count:
            (<Shards>owners[j * step]).prefetch(ranges[j].file, ranges[j].offset, 1)
        j = i + PREFETCH_DISTANCE
        if j < count:
            (<Shards>owners[j * step]).prefetch(
                ranges[j].file, ranges[j].offset, min(ranges[j].size, <uint64_t>512)
            )
        if ranges[i].complete:
            continue
        if load_acquire(&(<Shards>owners[i * step]).get(ranges[i].file).state) == SHARD_EXTERNAL:
            external = True
            if step:
                break
            continue
        read[0] += 1
        read[1] += ranges[i].size
        began = now_ns() if not advised and (is_timing_sample(i) or ranges[i].size >= LARGE_FRAME) else 0
        if i == 0 and ranges[0].size >= LARGE_FRAME:
            shard_will_need((<Shards>owners[0]).get(ranges[0].file), ranges[0].offset, ranges[0].size)
        gather_one(<Shards>owners[i * step], &ranges[i], out + ranges[i].at)
        if began and came_from_disk(now_ns() - began, ranges[i].size):
            advised = True
            if step:
                for j in range(i + 1, count):
                    advise_ranges(<Shards>owners[j * step], &ranges[j], 1)
            else:
                advise_ranges(<Shards>owners[0], ranges + i + 1, count - i - 1)
    return external


cdef size_t gather_prefetched(
    Prefetched prefetched, uint64_t first_file, Range* ranges, size_t count, uint8_t* out
) noexcept nogil:
    """Copy the ranges that have been read ahead. Returns how many others are left."""
    cdef const uint8_t* sources[PAGE_DISTANCE]
    cdef Range* group
    cdef size_t i, size, left = 0
    while count:
        group, size = ranges, min(count, <size_t>PAGE_DISTANCE)
        for i in range(size):
            sources[i] = NULL
            if not group[i].complete:
                sources[i] = prefetched.view(first_file + group[i].file, group[i].offset, group[i].size)
                prefetch_span(span_at(sources[i], group[i].size), 256 if sources[i] else 0)
        for i in range(size):
            if sources[i]:
                range_copy(&group[i], out + group[i].at, sources[i])
                group[i].complete = True
            left += not group[i].complete
        ranges, count = ranges + size, count - size
    return left


cdef gather_external(Shards shards, Range* ranges, size_t count, uint8_t* out, counter):
    """Have Python read the other ranges together. Those that it cannot are then read one by one."""
    cdef Buffer extents = Buffer()
    cdef Range* item
    cdef size_t i
    for i in range(count):
        if not ranges[i].complete and shards.get(ranges[i].file).state == SHARD_EXTERNAL:
            append_extent(&extents.vec, <uint32_t>ranges[i].file, 0, ranges[i].offset, ranges[i].size)
    cdef Prefetched prefetched = shards.external.read_many(extents.array(EXTENT), counter)
    if prefetched is None:
        raise TypeError("read_many must return a Prefetched")
    with nogil:
        gather_prefetched(prefetched, 0, ranges, count, out)
    for i in range(count):
        item = &ranges[i]
        if not item.complete and shards.get(item.file).state == SHARD_EXTERNAL:
            item.complete = shards.read_external(item.file, out + item.at, item.offset, item.size, counter)
            range_crc(item, out + item.at)
        if not item.complete:
            break


@cython.final
@cython.internal
cdef class Gathering:
    """Reads ranges into `buffer`. Made beforehand, so that a batch can let go of the GIL just once.

    Each time it takes the GIL back, a batch waits for any other busy thread.
    """

    cdef Shards shards
    cdef Buffer buffer
    cdef IoCounter counter
    cdef list prefetched
    cdef PyObject** each
    cdef size_t sources
    cdef uint64_t first_file
    cdef uint64_t[2] local

    def __cinit__(self, Shards shards, BatchReads reads):
        self.shards, self.buffer = shards, Buffer()
        if reads is not None:
            self.counter = reads.counter
            if shards in reads.first_files:
                self.first_file = reads.first_files[shards]
                self.prefetched = [<Prefetched?>each for each in reads.prefetched if each is not None]
                self.each, self.sources = PySequence_Fast_ITEMS(self.prefetched), len(self.prefetched)

    cdef int read(self, Range* ranges, size_t count) except -1 nogil:
        """Fill in each range's `at`, `complete` and `crc`."""
        cdef uint64_t total = 0
        cdef size_t i, left = count
        cdef PyObject* owner = <PyObject*>self.shards
        for i in range(count):
            ranges[i].at, ranges[i].complete = total, False
            total += ranges[i].size
            if total >> 62:
                with gil:
                    raise MemoryError()
        cdef uint8_t* out = vec_extend(&self.buffer.vec, total)
        for i in range(self.sources):
            if left:
                left = gather_prefetched(<Prefetched>self.each[i], self.first_file, ranges, count, out)
        if left and gather_local(&owner, 0, ranges, count, out, self.local):
            with gil:
                gather_external(self.shards, ranges, count, out, self.counter)
        return 0

    cdef Buffer finish(self):
        if self.counter is not None:
            self.counter.add(self.local[0], self.local[1], self.buffer.vec.n)
        return self.buffer


cdef Buffer gather_ranges(Shards shards, Range* ranges, size_t count, BatchReads reads):
    cdef Gathering gathering = Gathering(shards, reads)
    with nogil:
        gathering.read(ranges, count)
    return gathering.finish()
