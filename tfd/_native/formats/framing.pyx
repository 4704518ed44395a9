# TFRecord framing: length (8), its CRC (4), payload, its CRC (4).

cdef enum:
    FRAME_HEADER = 12
    FRAME_OVERHEAD = 16
    NOGIL_WALK_BYTES = 256 << 10
    READ_STEP = 256 << 10   # Still in the CPU's cache when it is checked.
    HEADER_TRIES = 2048     # In data full of zeros, a longer search would cost more than it can save.

cdef enum FrameState:
    FRAME_WHOLE
    FRAME_CUT
    FRAME_BAD_HEADER
    FRAME_BAD_PAYLOAD

FRAME_STATES = ("whole", "cut", "bad header", "bad payload")


cdef inline bint frame_header_ok(const uint8_t* p) noexcept nogil:
    return crc_masked(p, 8) == load32(p + 8)


cdef inline FrameState frame_check(Span rest, bint verify, uint64_t* length) noexcept nogil:
    """Check the record at the start of `rest`. `length` is 0 unless its header is valid."""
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


cdef void add_frame_crcs(uint8_t* frame, const uint8_t* end) noexcept nogil:
    """Add the CRCs to otherwise complete frames. In a separate loop, the CPU pipelines short CRCs."""
    cdef size_t length
    while frame < end:
        length = load64(frame)
        store32(frame + 8, crc_masked(frame, 8))
        store32(frame + FRAME_HEADER + length, crc_masked(frame + FRAME_HEADER, length))
        frame += length + FRAME_OVERHEAD


cdef int walk_frames(Span data, bint verify, Vec* spans, size_t* stop, uint64_t* claimed) except -1 nogil:
    """Append the start and size of each valid payload from `stop` on, and advance `stop` past them.

    Returns the FrameState of what comes next.
    """
    cdef size_t at = stop[0]
    cdef uint64_t length
    cdef uint8_t* row
    cdef FrameState state
    while True:
        prefetch(<uintptr_t>data.p + at + 2048)
        prefetch(<uintptr_t>data.p + at + 2048 + 128)
        state = frame_check(span_after(data, at), verify, &length)
        if state != FRAME_WHOLE:
            stop[0], claimed[0] = at, length
            return state
        row = vec_extend(spans, 16)
        store64(row, at + FRAME_HEADER)
        store64(row + 8, length)
        at += length + FRAME_OVERHEAD


def split_frames(data, bint verify=True):
    """Find the valid records at the start of `data`.

    Returns (spans, stop, state, length): each payload's start and size, as the rows of an array; then
    where the first record that is not whole starts, what is wrong with it, and the length it claims.
    """
    cdef Borrowed held = borrow(data)
    cdef Buffer spans = Buffer()
    cdef size_t stop = 0
    cdef uint64_t length
    cdef int state
    if held.span.n < NOGIL_WALK_BYTES:
        state = walk_frames(held.span, verify, &spans.vec, &stop, &length)
    else:
        with nogil:
            state = walk_frames(held.span, verify, &spans.vec, &stop, &length)
    return spans.array(np.int64).reshape(-1, 2), stop, FRAME_STATES[state], length


cdef inline bint frame_may_start(const uint8_t* p) noexcept nogil:
    return load32(p + 4) == 0 and frame_header_ok(p)


cdef int64_t first_frame(Span data, size_t tries) noexcept nogil:
    """Return the offset of the first valid header, or -1 if the first `tries` candidates hold none."""
    cdef const uint8_t* zero
    cdef size_t at = 0
    while tries and at + FRAME_HEADER <= data.n:
        if data.p[at + 4]:
            zero = <const uint8_t*>memchr(data.p + at + 4, 0, data.n - FRAME_HEADER - at + 1)
            if zero == NULL:
                break
            at = zero - data.p - 4
        if frame_may_start(data.p + at):
            return at
        at += 1
        tries -= 1
    return -1


def find_frame(data):
    """Return the offset of the first valid record header in `data`, or -1."""
    cdef Borrowed held = borrow(data)
    cdef int64_t at
    with nogil:
        at = first_frame(held.span, held.span.n)
    return at


def read_frames(int fd, uint64_t offset, uint8_t[::1] out not None, bint verify):
    """Fill `out` from the middle of a file, and split its records on the way.

    Returns how much was read before the file's end or an error, and None or (start, spans, size). The spans
    count from `start`, the first thing that looks like a record. That may be one nested in another, so they
    are right only for a reader whose own records lead exactly there.
    """
    cdef Buffer spans = Buffer()
    cdef size_t capacity = out.shape[0], filled = 0, size = 0
    cdef uint64_t length
    cdef int64_t start = -1, got
    with nogil:
        while filled < capacity:
            got = pread(fd, &out[filled], min(capacity - filled, <size_t>READ_STEP), offset + filled)
            if got <= 0:
                break
            if start < 0:
                start = first_frame(span_at(&out[filled], got), HEADER_TRIES)
                start += 0 if start < 0 else <int64_t>filled
            filled += got
            if start >= 0:
                walk_frames(span_at(&out[start], filled - start), verify, &spans.vec, &size, &length)
    return filled, (start, spans.array(np.int64).reshape(-1, 2), size) if size else None


def find_frame_end(data, bint complete):
    """Find the end of the record that starts `data` by its payload's CRC alone, or return -1.

    This gets past a damaged header without mistaking records nested in the payload for the file's own.
    `complete` says that the file ends where `data` does.
    """
    cdef Borrowed held = borrow(data)
    cdef const uint8_t* p = held.span.p
    cdef size_t n = held.span.n, at = FRAME_OVERHEAD, crc_end = FRAME_HEADER
    cdef uint32_t crc = 0
    with nogil:
        while at <= n:
            if (at == n and complete) or (at + FRAME_HEADER <= n and frame_may_start(p + at)):
                crc = tfd_crc32c(crc, p + crc_end, at - 4 - crc_end)
                crc_end = at - 4
                if crc_mask(crc) == load32(p + crc_end):
                    break
            at += 1
    return <int64_t>at if at <= n else -1


def copy_spans(data, const int64_t[:, ::1] spans):
    """Copy the spans of `data` into a list of bytes."""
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
