# One step's values of one feature, inside a record that holds a whole episode.

# Where they are. The Python side calls this a frame; it is unrelated to TFRecord's framing.
ctypedef struct StepSlice:
    uint32_t offset     # In the payload.
    uint32_t size
    uint32_t crc

FRAME = np.dtype([("offset", "<u4"), ("size", "<u4"), ("crc", "<u4")])


cdef inline bint skip_values(Span* rest, Kind kind, uint64_t count) noexcept nogil:
    cdef Span body
    cdef uint64_t size, number
    if kind == KIND_FLOAT:
        return count <= rest.n and span_take(rest, 4 * count, &body)
    while count:
        if kind == KIND_INT64:
            if not wire_varint(rest, &number):
                return False
        else:
            size = wire_expect(rest[0], TAG_1, &body)
            if size == 0:
                return False
            rest[0] = span_after(rest[0], size)
        count -= 1
    return True


def locate_frames(bytes record not None, bytes name not None, kind_name, const int64_t[::1] bounds not None):
    """Return the offset, size and CRC of each slice of a feature's values between adjacent `bounds`.

    Raises ValueError unless the feature is one list, packed if it is numbers, of exactly that many values.
    """
    cdef Span payload = span_of_bytes(record), rest = span_at(payload.p, 0), start
    cdef Kind kind = kind_named(kind_name)
    cdef Values values
    cdef Buffer frames = Buffer()
    cdef StepSlice* frame
    cdef Py_ssize_t i
    cdef bint valid = True
    if is_found(example_values(payload, span_of_bytes(name), &values)) and values.kind != KIND_NONE:
        if values.kind != kind:
            raise ValueError(f"they are {KIND_NAMES[<int>values.kind]}, not {kind_name}")
        if values.later.piece.n or values.later.outer.n or payload.n >> 32:
            raise ValueError("they are stored in several lists")
        rest = values.values
        if kind != KIND_BYTES and rest.n and wire_expect(values.values, TAG_1, &rest) != values.values.n:
            raise ValueError("they are not packed")
    with nogil:
        for i in range(1, bounds.shape[0]):
            start = rest
            valid = skip_values(&rest, kind, bounds[i] - bounds[i - 1])
            if not valid:
                break
            frame = <StepSlice*>vec_extend(&frames.vec, sizeof(StepSlice))
            frame.offset, frame.size = <uint32_t>(start.p - payload.p), <uint32_t>(start.n - rest.n)
            frame.crc = tfd_crc32c(0, start.p, frame.size)
    if not valid or rest.n:
        raise ValueError("there are too many" if valid else "there are too few")
    return frames.array(FRAME)


cdef int64_t frame_values(
    const uint8_t* data, const Range* ranges, size_t count, Kind kind, Vec* out, Vec* ends
) except -1 nogil:
    """Check and parse the frames. Returns how many come before the first that is wrong."""
    cdef Values values
    cdef Span stored
    cdef int64_t total = 0, more
    cdef size_t i
    vec_append64(ends, 0)
    for i in range(count):
        stored = span_at(data + ranges[i].at, ranges[i].size)
        if not ranges[i].complete or tfd_crc32c(0, stored.p, stored.n) != ranges[i].crc:
            return i
        values.kind, values.values, values.later = kind, stored, pieces_of(span_at(stored.p, 0))
        if kind == KIND_NONE:
            vec_append(out, stored)
            more = stored.n
        else:
            more = append_values(out, &values) if kind == KIND_BYTES else append_run(out, kind, stored)
        if more < 0:
            return i
        total += more
        vec_append64(ends, total)
    return count


@cython.final
cdef class Frames:
    """Reads through a section that has `width` frames for each step."""

    cdef IndexMap index
    cdef Section frames
    cdef uint64_t width

    def __cinit__(self, IndexMap index not None, section, uint32_t width):
        self.index = index
        self.frames = section_in(index, section, sizeof(StepSlice))
        self.width = width

    cdef Buffer locate(
        self, Records records, const int64_t[::1] episodes, const int64_t[::1] steps, uint32_t column
    ):
        """Return a Range for one column at each step, with the CRC that it should have."""
        cdef size_t count = steps.shape[0], i
        if <size_t>episodes.shape[0] != count or column >= self.width:
            raise ValueError("there must be an episode for each step, and such a column")
        cdef Buffer row_buffer = Buffer(), range_buffer = Buffer()
        cdef Row* rows = <Row*>vec_extend(&row_buffer.vec, count * sizeof(Row))
        cdef Range* ranges = <Range*>vec_extend(&range_buffer.vec, count * sizeof(Range))
        cdef StepSlice frame
        cdef uint64_t offset
        guard_arm()
        with nogil:
            gather_rows(records.table, &episodes[0], count, rows)
            for i in range(count):
                if <uint64_t>steps[i] >= self.frames.count // self.width:
                    index_fault()
                offset = self.frames.offset + (steps[i] * self.width + column) * sizeof(StepSlice)
                frame = (<const StepSlice*>self.index.at(offset, sizeof(StepSlice)))[0]
                if not range_inside(frame.offset, frame.size, rows[i].length):
                    index_fault()
                ranges[i].file, ranges[i].offset = rows[i].file, rows[i].offset + FRAME_HEADER + frame.offset
                ranges[i].size, ranges[i].crc_start, ranges[i].crc = frame.size, 0, frame.crc
            self.index.check_unchanged()
        return range_buffer

    def extents(
        self, Records records not None, const int64_t[::1] episodes not None,
        const int64_t[::1] steps not None, uint32_t column,
    ):
        """Return what `read` would read, as an extent for each step."""
        cdef Buffer located = self.locate(records, episodes, steps, column), extents = Buffer()
        cdef const Range* ranges = <const Range*>located.vec.p
        cdef Py_ssize_t i
        for i in range(steps.shape[0]):
            append_extent(&extents.vec, <uint32_t>ranges[i].file, 0, ranges[i].offset, ranges[i].size)
        return extents.array(EXTENT)

    def read(
        self, Records records not None, const int64_t[::1] episodes not None,
        const int64_t[::1] steps not None, uint32_t column, kind_name, bint copy, BatchReads reads=None,
    ):
        """Read one column at some steps of the records at `episodes`. Returns (values, step offsets).

        With no `kind_name`, the values are the frames' bytes.
        """
        cdef size_t count = steps.shape[0], i
        cdef Kind kind = KIND_NONE if kind_name is None else kind_named(kind_name)
        cdef Buffer located = self.locate(records, episodes, steps, column), out = Buffer(), ends = Buffer()
        cdef Range* ranges = <Range*>located.vec.p
        cdef Buffer data = gather_ranges(records.shards, ranges, count, reads)
        with nogil:
            i = frame_values(data.vec.p, ranges, count, kind, &out.vec, &ends.vec)
        if i < count:
            raise ReadFault(episodes[i])
        if kind == KIND_NONE:
            return out.array(np.uint8), ends.array(INT64)
        if kind != KIND_BYTES:
            return out.array(INT64 if kind == KIND_INT64 else FLOAT32), ends.array(INT64)
        owners = None if copy else [borrow(data)]
        return spans_to_objects(<Span*>out.vec.p, out.vec.n // sizeof(Span), owners), ends.array(INT64)
