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
    PREFETCH_DISTANCE = 8
    # One early line starts the walk of the page table, on which all of a range's prefetches would queue.
    PAGE_DISTANCE = 32


cdef inline bint worth_timing(size_t i) noexcept nogil:
    return i < 4 or i % 32 == 0


cdef int gather_rows(KeyTable table, const int64_t* positions, size_t count, Row* rows) except -1 nogil:
    cdef size_t i, j
    cdef uint64_t began = 0, offset
    cdef bint advised = False
    for i in range(count):
        if i + 2 * PREFETCH_DISTANCE < count:
            table.prefetch_row(positions[i + 2 * PREFETCH_DISTANCE])
        table.require(positions[i])
        began = now_ns() if worth_timing(i) and not advised else 0
        rows[i] = table.row(positions[i])[0]
        if began and came_from_disk(now_ns() - began, 0):
            advised = True
            for j in range(i + 1, count):
                if <uint64_t>positions[j] < table.rows.count:
                    offset = table.rows.offset + positions[j] * sizeof(Row)
                    region_will_need(table.index.region, offset, sizeof(Row))
    return table.index.confirm()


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


cdef tuple gather_records(Records records, const int64_t[::1] positions):
    cdef size_t count = positions.shape[0], i
    cdef Block row_block = Block(), range_block = Block(), span_block = Block()
    cdef Row* rows = <Row*>vec_extend(&row_block.vec, count * sizeof(Row))
    cdef Range* ranges = <Range*>vec_extend(&range_block.vec, count * sizeof(Range))
    cdef int64_t* spans = <int64_t*>vec_extend(&span_block.vec, count * 16)
    cdef const uint8_t* frame
    guard_arm()
    with nogil:
        gather_rows(records.table, &positions[0], count, rows)
        for i in range(count):
            ranges[i].file, ranges[i].offset = rows[i].file, rows[i].offset
            ranges[i].size = <uint64_t>rows[i].length + FRAME_OVERHEAD
            ranges[i].summed = FRAME_HEADER if records.verify else 0
    cdef Block data = gather_ranges(records.shards, ranges, count)
    for i in range(count):
        frame = data.vec.p + ranges[i].at
        if not ranges[i].whole or not (
            frame_matches_sum(frame, &rows[i], ranges[i].crc) if records.verify
            else frame_matches(frame, &rows[i], False)
        ):
            raise ReadFault(positions[i])
        spans[2 * i], spans[2 * i + 1] = ranges[i].at + FRAME_HEADER, rows[i].length
    return data.array(np.uint8), span_block.array(np.int64).reshape(-1, 2)


cdef tuple gather_samples(Samples samples, const int64_t[::1] positions, list wanted, bint copy):
    cdef size_t count = positions.shape[0], i, total = 0
    cdef Block row_block = Block(), chosen = Block(), owners = Block(), columns = Block()
    cdef Row* rows = <Row*>vec_extend(&row_block.vec, count * sizeof(Row))
    cdef const Member* members
    cdef Span field
    cdef int64_t j
    cdef dict names = {}
    guard_arm()
    with nogil:
        gather_rows(samples.table, &positions[0], count, rows)
        for i in range(count):
            samples.table.prefetch_key(positions[i])
    for i in range(count):
        members = samples.members_of(&rows[i])
        for column in range(rows[i].length if wanted is None else len(wanted)):
            j = column
            if wanted is None:
                samples.field_of(&rows[i], &members[j], &field)
                column = names.setdefault(span_to_str(field), len(names))
            else:
                j = -1
                for name in wanted[column]:
                    j = samples.find_field(&rows[i], members, span_of_bytes(<bytes?>name)) if j < 0 else j
            if j >= 0:
                vec_append(&chosen.vec, span_at(<const uint8_t*>&members[j], sizeof(Member)))
                vec_append64(&owners.vec, i)
                vec_append64(&columns.vec, column)
                total += 1
    keys = samples.table.keys(positions)
    owner_array = owners.array(np.int64)
    values = member_values(
        samples.shards, <const Member*>chosen.vec.p, total, rows, owner_array, positions, copy
    )
    return keys, list(names), owner_array, columns.array(np.int64), values


cdef object member_values(
    Shards shards, const Member* members, size_t count, const Row* rows, const int64_t[::1] owners,
    const int64_t[::1] positions, bint copy,
):
    cdef Block range_block = Block(), span_block = Block()
    cdef Range* ranges = <Range*>vec_extend(&range_block.vec, count * sizeof(Range))
    cdef Span* spans = <Span*>vec_extend(&span_block.vec, count * sizeof(Span))
    cdef const uint8_t* entry
    cdef size_t i
    for i in range(count):
        if members[i].stored >> 61:
            index_fault()
        ranges[i].file, ranges[i].offset = rows[owners[i]].file, members[i].header
        ranges[i].size, ranges[i].summed = member_extent(&members[i]), 0
    cdef Block data = gather_ranges(shards, ranges, count)
    expanded = []
    for i in range(count):
        entry = data.vec.p + ranges[i].at
        if not ranges[i].whole or tfd_crc32c(0, entry, members[i].header_size) != members[i].crc:
            raise ReadFault(positions[owners[i]])
        spans[i] = span_at(entry + members[i].header_size, members[i].stored)
        if members[i].kind == ENTRY_SPARSE:
            expanded.append(member_content(entry, &members[i]))
            if expanded[len(expanded) - 1] is UNREAD:
                raise ReadFault(positions[owners[i]])
            spans[i] = span_of_bytes(expanded[len(expanded) - 1])
    return spans_to_objects(spans, count, None if copy else [borrow(data)])


cdef advise_positions(KeyTable table, Shards shards, Samples samples, const int64_t[::1] positions):
    """Start reading these records from the disk, or with `samples`, these tar samples."""
    cdef Block block = Block()
    cdef const Member* members = NULL
    cdef Range* item
    cdef Row row
    cdef Py_ssize_t i
    cdef uint32_t j
    guard_arm()
    with nogil:
        for i in range(positions.shape[0]):
            table.require(positions[i])
            row = table.row(positions[i])[0]
            if samples is not None:
                members = samples.members_of(&row)
            for j in range(1 if members == NULL else row.length):
                item = <Range*>vec_extend(&block.vec, sizeof(Range))
                item.file, item.offset = row.file, row.offset
                item.size = <uint64_t>row.length + FRAME_OVERHEAD
                if members != NULL:
                    item.offset, item.size = members[j].header, tar_padded(member_extent(&members[j]))
        advise_ranges(shards, <Range*>block.vec.p, block.vec.n // sizeof(Range))
