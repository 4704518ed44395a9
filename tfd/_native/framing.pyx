# TFRecord framing: length (8), its CRC (4), payload, its CRC (4).

cdef enum:
    FRAME_HEADER = 12
    FRAME_OVERHEAD = 16

cdef enum FrameState:
    FRAME_WHOLE
    FRAME_CUT
    FRAME_BAD_HEADER
    FRAME_BAD_PAYLOAD

FRAME_STATES = ("whole", "cut", "bad header", "bad payload")


cdef inline bint frame_header_ok(const uint8_t* p) noexcept nogil:
    return crc_masked(p, 8) == load32(p + 8)


cdef inline FrameState frame_check(Span rest, bint verify, uint64_t* length) noexcept nogil:
    """Judge the record at the start of `rest`. `length` is 0 unless its header is sound."""
    length[0] = 0
    if rest.n < FRAME_HEADER:
        return FRAME_CUT
    if not frame_header_ok(rest.p):
        return FRAME_BAD_HEADER
    length[0] = load64(rest.p)
    if not range_inside(FRAME_OVERHEAD, length[0], rest.n):
        return FRAME_CUT
    if verify and crc_masked(rest.p + FRAME_HEADER, length[0]) != load32(rest.p + FRAME_HEADER + length[0]):
        return FRAME_BAD_PAYLOAD
    return FRAME_WHOLE


cdef inline void frame_seal(uint8_t* frame, size_t length) noexcept nogil:
    """Write the header and footer around a payload that is already in place."""
    store64(frame, length)
    store32(frame + 8, crc_masked(frame, 8))
    store32(frame + FRAME_HEADER + length, crc_masked(frame + FRAME_HEADER, length))


def split_frames(data, bint verify=True):
    """Find the sound records at the start of `data`.

    Returns (spans, stop, state, length): each payload's start and size, as the rows of an array; then
    where the first record that is not whole starts, what is wrong with it, and the length it claims.
    """
    cdef Borrowed held = borrow(data)
    cdef Block spans = Block()
    cdef size_t at = 0
    cdef uint64_t length
    cdef FrameState state
    with nogil:
        while True:
            state = frame_check(span_after(held.span, at), verify, &length)
            if state != FRAME_WHOLE:
                break
            vec_append64(&spans.vec, at + FRAME_HEADER)
            vec_append64(&spans.vec, length)
            at += length + FRAME_OVERHEAD
    return spans.array(np.int64).reshape(-1, 2), at, FRAME_STATES[<int>state], length


cdef inline bint frame_may_start(const uint8_t* p) noexcept nogil:
    return load32(p + 4) == 0 and frame_header_ok(p)


def find_frame(data):
    """The offset of the first sound record header in `data`, or -1."""
    cdef Borrowed held = borrow(data)
    cdef size_t at = 0
    with nogil:
        while at + FRAME_HEADER <= held.span.n and not frame_may_start(held.span.p + at):
            at += 1
    return <int64_t>at if at + FRAME_HEADER <= held.span.n else -1


def find_frame_end(data, bint complete):
    """Where the record that starts `data` ends, going by its payload's CRC alone; -1 if nowhere.

    This gets past a damaged header without mistaking records nested in the payload for the file's own.
    `complete` says that the file ends where `data` does.
    """
    cdef Borrowed held = borrow(data)
    cdef const uint8_t* p = held.span.p
    cdef size_t n = held.span.n, at = FRAME_OVERHEAD, summed = FRAME_HEADER
    cdef uint32_t crc = 0
    with nogil:
        while at <= n:
            if (at == n and complete) or (at + FRAME_HEADER <= n and frame_may_start(p + at)):
                crc = tfd_crc32c(crc, p + summed, at - 4 - summed)
                summed = at - 4
                if crc_mask(crc) == load32(p + summed):
                    break
            at += 1
    return <int64_t>at if at <= n else -1


def copy_spans(data, const int64_t[:, ::1] spans):
    """The spans of `data` as a list of bytes."""
    cdef Borrowed held = borrow(data)
    cdef Span part
    cdef Py_ssize_t i
    if spans.shape[1] != 2:
        raise ValueError("spans are rows of start and size")
    copies = []
    for i in range(spans.shape[0]):
        span_within(held.span, spans[i, 0], spans[i, 1], &part)
        copies.append(span_to_bytes(part))
    return copies


@cython.final
cdef class FrameBuffer:
    """Collects framed records for a writer."""

    cdef Vec vec
    cdef bint closed

    def __dealloc__(self):
        free(self.vec.p)

    cdef Py_ssize_t append(self, Span payload) except -1:
        cdef uint8_t* frame
        with cython.critical_section(self):
            if self.closed:
                raise ValueError("the writer is closed")
            frame = vec_extend(&self.vec, payload.n + FRAME_OVERHEAD)
            if payload.n:
                memcpy(frame + FRAME_HEADER, payload.p, payload.n)
            frame_seal(frame, payload.n)
            return self.vec.n

    def add(self, record, /):
        """Append one record, and return the number of bytes now held."""
        if type(record) is bytes:
            return self.append(span_of_bytes(record))
        cdef Borrowed held = borrow(record)
        return self.append(held.span)

    def extend(self, frames, /):
        """Append records that are framed already, and return the number of bytes now held."""
        cdef Borrowed held = borrow(frames)
        with cython.critical_section(self):
            if self.closed:
                raise ValueError("the writer is closed")
            vec_append(&self.vec, held.span)
            return self.vec.n

    def take(self):
        """Return what is held, and hold nothing."""
        with cython.critical_section(self):
            taken = span_to_bytes(span_of_vec(&self.vec))
            self.vec.n = 0
        return taken

    def close(self):
        """Refuse further records. What is held can still be taken."""
        with cython.critical_section(self):
            self.closed = True
