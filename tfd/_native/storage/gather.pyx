# Copies many ranges of a dataset's files into one buffer. Warm, it prefetches them into the CPU's cache.
# Once one comes from the disk, it asks for all the others at once.

ctypedef struct Range:
    uint64_t file
    uint64_t offset
    uint64_t size
    uint64_t at         # Where it goes in the buffer.
    uint64_t summed     # The CRC is taken from this byte to the last four, unless it is 0.
    uint32_t crc
    uint32_t whole

cdef enum:
    LARGE_FRAME = 16384
    PREFETCH_DISTANCE = 8
    # One early line starts the walk of the page table, on which all of a range's prefetches would queue.
    PAGE_DISTANCE = 32


cdef inline bint worth_timing(size_t i) noexcept nogil:
    return i < 4 or i % 32 == 0


cdef inline void range_sum(Range* item, const uint8_t* copied) noexcept nogil:
    if item.summed:
        item.crc = tfd_crc32c(0, copied + item.summed, item.size - item.summed - 4)


cdef int gather_one(Shards shards, Range* item, uint8_t* out) except -1 nogil:
    cdef Shard* shard = shards.get(item.file)
    cdef const uint8_t* source = shard_view_strict(shard, item.offset, item.size)
    cdef uint64_t inner = item.size - item.summed - 4
    if source != NULL:
        if item.summed and item.size >= LARGE_FRAME:
            memcpy(out, source, item.summed)
            item.crc = tfd_crc32c_copy(0, out + item.summed, source + item.summed, inner)
            memcpy(out + item.size - 4, source + item.size - 4, 4)
        else:
            memcpy(out, source, item.size)
            range_sum(item, out)
        item.whole = shard_view_held(shard)
    if not item.whole:
        item.whole = shards.read(item.file, out, item.offset, item.size)
        range_sum(item, out)
    return 0


cdef inline int append_range(Vec* ranges, uint64_t file, uint64_t offset, uint64_t size) except -1 nogil:
    cdef Range* item = <Range*>vec_extend(ranges, sizeof(Range))
    item.file, item.offset, item.size = file, offset, size
    return 0


cdef int advise_ranges(Shards shards, const Range* ranges, size_t count) except -1 nogil:
    """Ranges that follow one another are asked for together."""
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
    """Returns whether it left any external ranges."""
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
        began = now_ns() if not advised and (worth_timing(i) or ranges[i].size >= LARGE_FRAME) else 0
        if i == 0 and ranges[0].size >= LARGE_FRAME:
            shard_will_need(shards.get(ranges[0].file), ranges[0].offset, ranges[0].size)
        gather_one(shards, &ranges[i], out + ranges[i].at)
        if began and came_from_disk(now_ns() - began, ranges[i].size):
            advised = True
            advise_ranges(shards, ranges + i + 1, count - i - 1)
    return external


cdef Block gather_ranges(Shards shards, Range* ranges, size_t count):
    """Fill in each range's `at`, `whole` and `crc`, and return the buffer."""
    cdef Block block = Block()
    cdef Borrowed held
    cdef uint64_t total = 0
    cdef size_t i
    cdef bint external
    for i in range(count):
        ranges[i].at, ranges[i].whole = total, False
        total += ranges[i].size
        if total >> 62:
            raise MemoryError()
    cdef uint8_t* out = vec_extend(&block.vec, total)
    with nogil:
        external = gather_local(shards, ranges, count, out)
    if external:
        waiting = [i for i in range(count) if shards.get(ranges[i].file).state == SHARD_EXTERNAL]
        wanted = [(ranges[i].file, ranges[i].offset, ranges[i].size) for i in waiting]
        for i, data in zip(waiting, shards.external.read_many(wanted)):
            held = borrow(data)
            ranges[i].whole = held.span.n == ranges[i].size
            if ranges[i].whole and held.span.n:
                memcpy(out + ranges[i].at, held.span.p, held.span.n)
                range_sum(&ranges[i], out + ranges[i].at)
    return block
