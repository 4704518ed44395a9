# Single TFRecord records, by position or key. What is wanted is copied out first and the record checked
# afterwards, so a file that changes during the read cannot slip wrong bytes past the check.

cdef enum Want:
    WANT_PAYLOAD
    WANT_FIRST
    WANT_ALL
    WANT_ARRAY

cdef enum:
    STACK_FRAME = 2048


class InFeatureLists(Exception):
    """In the record at a position (the one argument), the name asked for is a feature list's."""


cdef object NOT_AN_EXAMPLE = object()
cdef object IN_LISTS = object()


cdef inline bint frame_matches(const uint8_t* frame, const Row* row, bint verify) noexcept nogil:
    """Return whether a frame is the indexed one. Even unverified, its length and stored CRC must be."""
    if load64(frame) != row.length or load32(frame + FRAME_HEADER + row.length) != row.crc:
        return False
    return not verify or (frame_header_ok(frame) and crc_masked(frame + FRAME_HEADER, row.length) == row.crc)


cdef inline bint frame_matches_crc(const uint8_t* frame, const Row* row, uint32_t crc) noexcept nogil:
    """Do `frame_matches` with `verify`, for a payload whose CRC was computed while it was copied."""
    return crc_mask(crc) == row.crc and frame_matches(frame, row, False) and frame_header_ok(frame)


cdef inline object wanted_value(Span payload, Want want, Span name):
    cdef Values values
    cdef Span run
    cdef Pieces steps
    if want == WANT_PAYLOAD:
        return copy_out(payload)
    if not is_found(example_values(payload, name, &values)):
        return IN_LISTS if example_find(payload, MAP_FEATURE_LISTS, name, &steps) == FOUND else None
    if want == WANT_ALL:
        return values_to_list(&values) or None
    if want == WANT_ARRAY:
        return values_to_array(&values)
    if not is_found(values_run(&values, &run)):
        return None
    return copy_out(run) if values.kind == KIND_BYTES else run_pop(values.kind, &run)


cdef inline bint wanted_bytes(Span payload, Want want, Span name, Span* part) noexcept nogil:
    """Point `part` at the wanted value. False unless it is a plain slice of the payload."""
    cdef Values values
    part[0] = payload
    return want == WANT_PAYLOAD or (
        want == WANT_FIRST
        and example_values(payload, name, &values) == FOUND
        and values.kind == KIND_BYTES
        and values_run(&values, part) == FOUND
    )


cdef object copy_verified(const uint8_t* frame, const Row* row, Span part):
    """Copy a part of a large frame and check the whole, in one pass over memory."""
    cdef bytes copy = PyBytes_FromStringAndSize(NULL, part.n)
    cdef uint8_t* out = <uint8_t*>PyBytes_AS_STRING(copy)
    cdef const uint8_t* payload = frame + FRAME_HEADER
    cdef uint32_t crc
    cdef bint matches
    with nogil:
        crc = tfd_crc32c_copy(tfd_crc32c(0, payload, part.p - payload), out, part.p, part.n)
        crc = tfd_crc32c(crc, part.p + part.n, payload + row.length - part.p - part.n)
        matches = frame_matches_crc(frame, row, crc)
    return copy if matches else MISMATCH


cdef int add_frames(
    Batch batch, const uint8_t* data, const Row* rows, const Range* ranges, size_t count
) except -1 nogil:
    """Give an empty batch the payloads of gathered frames, up to the first that is not the indexed one."""
    cdef Span* spans = <Span*>vec_extend(&batch.spans, count * sizeof(Span))
    cdef size_t i
    for i in range(count):
        if not ranges[i].complete or not (
            frame_matches_crc(data + ranges[i].at, &rows[i], ranges[i].crc) if ranges[i].crc_start
            else frame_matches(data + ranges[i].at, &rows[i], False)
        ):
            break
        spans[i] = span_at(data + ranges[i].at + FRAME_HEADER, rows[i].length)
        batch.size += rows[i].length
        batch.count += 1
    return 0


@cython.final
cdef class Records(Reader):
    """Reads the TFRecord records that `table` describes from `shards`."""

    cdef bint verify

    def __cinit__(self, KeyTable table not None, Shards shards not None, bint verify, recover=None):
        self.table = table
        self.shards = shards
        self.recover = recover
        self.verify = verify
        if table.rows.count:
            guard_arm()
            table.typical_size = <uint64_t>table.row(0).length + FRAME_OVERHEAD

    cdef inline object take(self, const uint8_t* frame, const Row* row, Want want, Span name):
        """Return the wanted part of a frame, NOT_AN_EXAMPLE, or MISMATCH if it is not the indexed frame."""
        cdef Span payload = span_at(frame + FRAME_HEADER, row.length), part
        cdef bint matches
        if self.verify and row.length >= NOGIL_BYTES and wanted_bytes(payload, want, name, &part):
            return copy_verified(frame, row, part)
        try:
            value = wanted_value(payload, want, name)
        except MalformedMessage:
            return NOT_AN_EXAMPLE if frame_matches(frame, row, True) else MISMATCH
        if self.verify and row.length >= NOGIL_BYTES:
            with nogil:
                matches = frame_matches(frame, row, True)
        else:
            matches = frame_matches(frame, row, self.verify)
        return value if matches else MISMATCH

    cdef object take_by_reading(self, const Row* row, Want want, Span name):
        cdef uint8_t small[STACK_FRAME]
        cdef uint8_t* frame = small
        cdef uint64_t size = <uint64_t>row.length + FRAME_OVERHEAD
        cdef Buffer large
        cdef bint complete
        if size > STACK_FRAME:
            large = Buffer()
            frame = vec_extend(&large.vec, size)
        with nogil:
            complete = self.shards.read(row.file, frame, row.offset, size)
        return self.take(frame, row, want, name) if complete else MISMATCH

    cdef object fetch(self, int64_t position, Want want, Span name):
        cdef Row row = self.table.row(position)[0]
        cdef uint64_t size = <uint64_t>row.length + FRAME_OVERHEAD, began = 0
        cdef Shard* shard = self.shards.get(row.file)
        cdef const uint8_t* frame = shard_view(shard, row.offset, size)
        self.table.index.check_unchanged()
        value = MISMATCH
        if frame != NULL:
            prefetch(<uintptr_t>frame + size - 4)
            prefetch(<uintptr_t>frame + size - 68)
            if size >= LARGE_FRAME and (self.verify or want == WANT_PAYLOAD):
                began = self.shards.begin_large_read(shard, row.offset, size)
            value = self.take(frame, &row, want, name)
            if began:
                self.shards.end_large_read(began, size)
            if not shard_intact(shard):
                value = MISMATCH
        if value is MISMATCH:
            value = self.take_by_reading(&row, want, name)
            if value is MISMATCH:
                raise ReadFault(position)
        if value is NOT_AN_EXAMPLE:
            raise NotAnExample(position)
        if value is IN_LISTS:
            raise InFeatureLists(position)
        return value

    cdef Batch fetch_many(self, Borrowed held, BatchReads reads):
        cdef const int64_t* positions = <const int64_t*>held.span.p
        cdef size_t count = held.span.n // 8, i
        cdef Buffer row_buffer = Buffer(), range_buffer = Buffer()
        cdef Row* rows = <Row*>vec_extend(&row_buffer.vec, count * sizeof(Row))
        cdef Range* ranges = <Range*>vec_extend(&range_buffer.vec, count * sizeof(Range))
        cdef Gathering gathering = Gathering(self.shards, reads)
        cdef Batch batch = Batch([])
        guard_arm()
        with nogil:
            gather_rows(self.table, positions, count, rows)
            for i in range(count):
                ranges[i].file, ranges[i].offset = rows[i].file, rows[i].offset
                ranges[i].size = <uint64_t>rows[i].length + FRAME_OVERHEAD
                ranges[i].crc_start = FRAME_HEADER if self.verify else 0
            gathering.read(ranges, count)
            add_frames(batch, gathering.buffer.vec.p, rows, ranges, count)
        batch.held.append(borrow(gathering.finish()))
        if batch.count < count:
            raise ReadFault(positions[batch.count])
        return batch

    cdef int append_extents(self, const Row* row, uint32_t step, Vec* fields, Vec* extents) except -1 nogil:
        return append_extent(extents, row.file, step, row.offset, <uint64_t>row.length + FRAME_OVERHEAD)

    cdef object attempt(self, Method method, target, argument):
        cdef Span name = span_at(NULL, 0)
        cdef int64_t position
        if method == GATHER:
            return self.fetch_many(self.positions_of(target), argument)
        if method == GET_AT:
            position = target
            self.table.require(position)
            guard_arm()
            return self.fetch(position, WANT_PAYLOAD, name)
        if method == GET:
            position = self.table.position_of(target, self.shards)
            return None if position < 0 else self.fetch(position, WANT_PAYLOAD, name)
        owner = feature_name(argument, &name)
        position = self.table.position_of(target, self.shards)
        if position < 0 or owner is None:
            return None
        if method == FEATURE:
            return self.fetch(position, WANT_FIRST, name)
        return self.fetch(position, WANT_ARRAY if method == ARRAY else WANT_ALL, name)

    def raw_at(self, position, /):
        """Return the payload at a position."""
        return self.call(GET_AT, position)

    def raw(self, key, /):
        """Return the payload under a key, or None."""
        return self.call(GET, key)

    def feature_list(self, key, name, /):
        """Return the values of a feature, or None if it has none."""
        return self.call(FEATURE_LIST, key, name)

    def array(self, key, name, /):
        """Return the values of a feature as an array, or None if it is absent."""
        return self.call(ARRAY, key, name)

    def sample_at(self, position, Prepared spec, bint copy, /):
        """Return the parsed record at a position, with no `spec` all of it. None if it is unusual."""
        payload = self.call(GET_AT, position)
        return unspecified_sample(span_of_bytes(payload)) if spec is None else spec.sample_of(payload, copy)

    def gather(self, object target not None, BatchReads reads=None, /):
        """Read the records at an array of positions, or under a list of keys, into one Batch."""
        return self.call(GATHER, target, reads)

    def columns(self, object target not None, Prepared spec not None, bint copy, BatchReads reads=None, /):
        """Do `gather`, and then `spec.columns`."""
        return spec.columns(self.call(GATHER, target, reads), copy)

    def itself(self):
        """Return this reader, for callers that may hold a proxy for it."""
        return self
