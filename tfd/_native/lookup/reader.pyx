# What the TFRecord and tar readers share: their faults, and the loop that recovers from them.

class ReadFault(Exception):
    """The bytes at a position (the one argument) are not what the index describes."""


class NotAnExample(Exception):
    """The record at a position (the one argument) is valid, but is not an Example."""


cdef tuple FAULTS = (IndexFault, ReadFault, NotAnExample, FileNotFoundError, MemoryError)

# The result of a read whose bytes are not the indexed ones.
cdef object MISMATCH = object()

# The readers' public methods.
cdef enum Method:
    FIND
    GET_AT
    GET
    FEATURE
    FEATURE_LIST
    ARRAY
    EXTENTS
    GATHER
    PLACES


cdef inline object feature_name(name, Span* text):
    if not isinstance(name, (str, bytes)):
        raise TypeError(f"a feature's name is a str, not {type(name).__name__}")
    return key_text(name, text)


cdef int gather_rows(KeyTable table, const int64_t* positions, size_t count, Row* rows) except -1 nogil:
    """Copy the rows at `positions`. Once one comes from the disk, all the others are requested."""
    cdef size_t i, j
    cdef uint64_t began = 0, offset
    cdef bint advised = False
    for i in range(count):
        if i + 2 * PREFETCH_DISTANCE < count:
            table.prefetch_row(positions[i + 2 * PREFETCH_DISTANCE])
        table.require(positions[i])
        began = now_ns() if is_timing_sample(i) and not advised else 0
        rows[i] = table.row(positions[i])[0]
        if began and came_from_disk(now_ns() - began, 0):
            advised = True
            for j in range(i + 1, count):
                if <uint64_t>positions[j] < table.rows.count:
                    offset = table.rows.offset + positions[j] * sizeof(Row)
                    region_will_need(table.index.region, offset, sizeof(Row))
    return table.index.check_unchanged()


cdef int advise_rows(KeyTable table, const int64_t* positions, size_t count) except -1 nogil:
    """Start reading the rows at sorted positions from the disk. A fault would read 2 MiB around each."""
    cdef size_t i, first = 0
    for i in range(count):
        table.require(positions[i])
        if i + 1 == count or <uint64_t>positions[i + 1] - positions[i] > 4 * page_size // sizeof(Row):
            region_will_need(
                table.index.region,
                table.rows.offset + positions[first] * sizeof(Row),
                (positions[i] - positions[first] + 1) * sizeof(Row),
            )
            first = i + 1
    return 0


@cython.internal
cdef class Reader:
    """Reads the rows of `table` from `shards`.

    When a method meets one of FAULTS, it calls `recover(fault)`, unless that is None. The callback raises
    the true cause, or returns a new reader on which the call is repeated. It must limit its own attempts.
    """

    cdef KeyTable table
    cdef Shards shards
    cdef object recover

    cdef object attempt(self, Method method, target, argument):
        """Run a method once. `target` is a key, a position or an array of positions."""
        raise NotImplementedError

    cdef int append_extents(self, const Row* row, uint32_t step, Vec* fields, Vec* extents) except -1 nogil:
        """Append the parts of a file that a row covers: for tar, those of some fields' Spans, or of all."""
        with gil:
            raise NotImplementedError

    cdef Borrowed positions_of(self, target):
        """Return the int64 positions of an array of them, or of a list of keys. KeyError if one is absent."""
        cdef Borrowed held
        cdef size_t i
        if type(target) is not list:
            held = borrow(target, PyBUF_RECORDS_RO)
            if held.view.itemsize != 8 or held.view.format[0] not in b"lq" or held.view.ndim != 1:
                raise ValueError("positions are a flat array of int64")
            if not PyBuffer_IsContiguous(&held.view, b"C"):
                raise ValueError("positions must be contiguous")
            return held
        held = borrow(self.table.positions_of(target, self.shards))
        for i in range(held.span.n // 8):
            if <int64_t>load64(held.span.p + 8 * i) < 0:
                raise KeyError((<object>target).__getitem__(i))
        return held

    cdef list_extents(self, const int64_t[::1] positions, const int64_t[::1] steps, list wanted):
        cdef Buffer extents = Buffer(), spans = Buffer()
        cdef Vec* fields = NULL if wanted is None else &spans.vec
        names = [name for column in wanted or () for name in column]
        for name in names:
            (<Span*>vec_extend(fields, sizeof(Span)))[0] = span_of_bytes(<bytes?>name)
        cdef Row row
        cdef size_t i, count = positions.shape[0]
        if <size_t>steps.shape[0] != count:
            raise ValueError("there must be a step for each position")
        with nogil:
            advise_rows(self.table, &positions[0], count)
            for i in range(count):
                if i % 1024 == 0:
                    guard_arm()
                if i + 2 * PREFETCH_DISTANCE < count:
                    self.table.prefetch_row(positions[i + 2 * PREFETCH_DISTANCE])
                row = self.table.row(positions[i])[0]
                self.shards.get(row.file)
                self.append_extents(&row, <uint32_t>steps[i], fields, &extents.vec)
            self.table.index.check_unchanged()
        return extents.array(EXTENT)

    @cython.final
    cdef inline object call(self, Method method, target, argument=None):
        """Run a method, recovering from faults."""
        while True:
            try:
                if method == FIND:
                    return self.table.position_of(target, None)
                if method == EXTENTS:
                    return self.list_extents(target, argument[0], argument[1])
                return self.attempt(method, target, argument)
            except FAULTS as caught:
                if self.recover is None:
                    raise
                fault = caught.with_traceback(None)
            # Outside the handler, so that the fault is not chained to the error that the user sees.
            self = <Reader?>self.recover(fault)

    def find(self, key, /):
        """Return the position of the last row with this key, or -1."""
        return self.call(FIND, key)

    def feature(self, key, name, /):
        """Return the first value of a feature, or the content of a tar field. None if there is none."""
        return self.call(FEATURE, key, name)

    def extents(self, object positions not None, object steps not None, list wanted=None, /):
        """Return what `gather` would read. Each extent has the step that is given for its position."""
        return self.call(EXTENTS, positions, (steps, wanted))
