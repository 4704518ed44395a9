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


cdef int gather_one(Shards shards, Range* item, uint8_t* out) except -1 nogil:
    cdef Shard* shard = shards.get(item.file)
    cdef const uint8_t* source = shard_view_strict(shard, item.offset, item.size)
    cdef uint64_t inner = item.size - item.crc_start - 4
    if source != NULL:
        if item.crc_start and item.size >= LARGE_FRAME:
            memcpy(out, source, item.crc_start)
            item.crc = tfd_crc32c_copy(0, out + item.crc_start, source + item.crc_start, inner)
            memcpy(out + item.size - 4, source + item.size - 4, 4)
        else:
            memcpy(out, source, item.size)
            range_crc(item, out)
        item.complete = shard_view_valid(shard)
    if not item.complete:
        item.complete = shards.read(item.file, out, item.offset, item.size)
        range_crc(item, out)
    return 0


cdef inline int append_range(Vec* ranges, uint64_t file, uint64_t offset, uint64_t size) except -1 nogil:
    cdef Range* item = <Range*>vec_extend(ranges, sizeof(Range))
    item.file, item.offset, item.size = file, offset, size
    return 0


cdef int advise_ranges(Shards shards, const Range* ranges, size_t count) except -1 nogil:
    """Start reading ranges from the disk, with one request for those that are adjacent."""
    cdef size_t i = 0, first
    cdef uint64_t end
    while i < count:
        first, end = i, ranges[i].offset + ranges[i].size
        i += 1
        while i < count and ranges[i].file == ranges[first].file and ranges[i].offset == end:
            if end - ranges[first].offset > 1 << 17:    # Linux cuts a longer request short.
                break
            end += ranges[i].size
            i += 1
        shard_will_need(shards.get(ranges[first].file), ranges[first].offset, end - ranges[first].offset)
    return 0


cdef int gather_local(Shards shards, Range* ranges, size_t count, uint8_t* out) except -1 nogil:
    """Copy the ranges of local files. Returns whether any external ones are left."""
    cdef size_t i, j
    cdef uint64_t began
    cdef bint advised = False, external = False
    for i in range(min(count, <size_t>PREFETCH_DISTANCE)):
        shards.prefetch(ranges[i].file, ranges[i].offset, min(ranges[i].size, <uint64_t>512))
    for i in range(count):
        j = i + PAGE_DISTANCE
        if j < count:
            shards.prefetch(ranges[j].file, ranges[j].offset, 1)
        j = i + PREFETCH_DISTANCE
        if j < count:
            shards.prefetch(ranges[j].file, ranges[j].offset, min(ranges[j].size, <uint64_t>512))
        if load_acquire(&shards.get(ranges[i].file).state) == SHARD_EXTERNAL:
            external = True
            continue
        began = now_ns() if not advised and (is_timing_sample(i) or ranges[i].size >= LARGE_FRAME) else 0
        if i == 0 and ranges[0].size >= LARGE_FRAME:
            shard_will_need(shards.get(ranges[0].file), ranges[0].offset, ranges[0].size)
        gather_one(shards, &ranges[i], out + ranges[i].at)
        if began and came_from_disk(now_ns() - began, ranges[i].size):
            advised = True
            advise_ranges(shards, ranges + i + 1, count - i - 1)
    return external


cdef Buffer gather_ranges(Shards shards, Range* ranges, size_t count):
    """Read the ranges into a new buffer, and fill in each one's `at`, `complete` and `crc`."""
    cdef Buffer buffer = Buffer()
    cdef Borrowed held
    cdef uint64_t total = 0
    cdef size_t i
    cdef bint external
    for i in range(count):
        ranges[i].at, ranges[i].complete = total, False
        total += ranges[i].size
        if total >> 62:
            raise MemoryError()
    cdef uint8_t* out = vec_extend(&buffer.vec, total)
    with nogil:
        external = gather_local(shards, ranges, count, out)
    if external:
        waiting = [i for i in range(count) if shards.get(ranges[i].file).state == SHARD_EXTERNAL]
        wanted = [(ranges[i].file, ranges[i].offset, ranges[i].size) for i in waiting]
        for i, data in zip(waiting, shards.external.read_many(wanted)):
            held = borrow(data)
            ranges[i].complete = held.span.n == ranges[i].size
            if ranges[i].complete and held.span.n:
                memcpy(out + ranges[i].at, held.span.p, held.span.n)
                range_crc(&ranges[i], out + ranges[i].at)
    return buffer
