# Packs documents into rows. What it gives is a stored format: never change it.

cdef enum:
    LONGEST_ROW = 1 << 24

# Some consecutive tokens of one document.
ctypedef struct Segment:
    int64_t document
    uint32_t start
    uint32_t size

SEGMENT = np.dtype([("document", "<i8"), ("start", "<u4"), ("size", "<u4")])


@cython.final
@cython.internal
cdef class Packer:
    """The rows so far, and the documents that wait for one, in a queue for each size."""

    cdef Buffer segments, ends
    cdef uint32_t* firsts   # For each size: a document's number + 1, or 0.
    cdef uint32_t* lasts
    cdef uint32_t* nexts    # For each document, likewise.
    cdef uint64_t* waiting  # One bit for each size.
    cdef int64_t largest    # No size above this is waiting.

    def __cinit__(self, const int64_t[::1] documents not None, const int64_t[::1] sizes not None, length):
        cdef Py_ssize_t i
        if not 0 < length <= LONGEST_ROW or documents.shape[0] != sizes.shape[0] or sizes.shape[0] >= 1 << 30:
            raise ValueError("a row has 1 to 2**24 tokens, and each document needs a size")
        for i in range(sizes.shape[0]):
            if <uint64_t>sizes[i] >> 32:
                raise ValueError("a document has 0 to 2**32 - 1 tokens")
        self.segments, self.ends = Buffer(), Buffer()
        self.firsts = <uint32_t*>allocate_zeros(length, 4)
        self.lasts = <uint32_t*>allocate_zeros(length, 4)
        self.nexts = <uint32_t*>allocate_zeros(sizes.shape[0], 4)
        self.waiting = <uint64_t*>allocate_zeros(length // 64 + 1, 8)

    def __dealloc__(self):
        free(self.firsts)
        free(self.lasts)
        free(self.nexts)
        free(self.waiting)

    cdef inline int add(self, int64_t document, int64_t start, int64_t size) except -1 nogil:
        cdef Segment* segment = <Segment*>vec_extend(&self.segments.vec, sizeof(Segment))
        segment.document, segment.start, segment.size = document, <uint32_t>start, <uint32_t>size
        return 0

    cdef inline int end_row(self) except -1 nogil:
        return vec_append64(&self.ends.vec, self.segments.vec.n // sizeof(Segment))

    cdef inline void push(self, uint32_t number, int64_t size) noexcept nogil:
        if self.firsts[size]:
            self.nexts[self.lasts[size] - 1] = number + 1
        else:
            self.firsts[size] = number + 1
        self.lasts[size] = number + 1
        self.waiting[size >> 6] |= 1ULL << (size & 63)
        self.largest = max(self.largest, size)

    cdef inline uint32_t pop(self, int64_t size) noexcept nogil:
        cdef uint32_t number = self.firsts[size] - 1
        self.firsts[size] = self.nexts[number]
        if not self.firsts[size]:
            self.waiting[size >> 6] &= ~(1ULL << (size & 63))
        return number

    cdef inline int64_t best_fit(self, int64_t room) noexcept nogil:
        """Return the largest waiting size that fits, or 0."""
        cdef int64_t most = min(room, self.largest), at = most >> 6, size
        cdef uint64_t word = self.waiting[at] & (~0ULL >> (63 - (most & 63)))
        while not word and at:
            at -= 1
            word = self.waiting[at]
        size = 64 * at + 63 - leading_zeros(word) if word else 0
        if most == self.largest:
            self.largest = size
        return size


def pack_whole(const int64_t[::1] documents, const int64_t[::1] sizes, int64_t length, int64_t reach):
    """Return the segments of all rows, and where each row's end.

    A long document's first segments are rows of their own. Any other row starts with the earliest document
    that is left, and then takes the largest that fit, among those that start within `reach` tokens of it.
    """
    cdef Packer packer = Packer(documents, sizes, length)
    cdef Py_ssize_t i, entered = 0, number
    cdef int64_t ahead = 0, start, size, room
    with nogil:
        for i in range(sizes.shape[0]):
            while entered < sizes.shape[0] and (entered <= i or ahead < reach):
                if <uint64_t>sizes[entered] % length:
                    packer.push(<uint32_t>entered, <uint64_t>sizes[entered] % length)
                ahead += sizes[entered]
                entered += 1
            ahead -= sizes[i]
            start, size, room = 0, <uint32_t>sizes[i], length
            while size >= length:
                packer.add(documents[i], start, length)
                packer.end_row()
                start, size = start + length, size - length
            if packer.firsts[size] != i + 1:
                continue
            while size:
                number = packer.pop(size)
                packer.add(documents[number], sizes[number] - size, size)
                room -= size
                size = packer.best_fit(room)
            packer.end_row()
    return packer.segments.array(SEGMENT), packer.ends.array(INT64)


def pack_joined(const int64_t[::1] documents, const int64_t[::1] sizes, int64_t length, int64_t used):
    """As `pack_whole`, but join the documents and cut them. `used` tokens are in the first row already.

    A last row that is not full is left open.
    """
    cdef Packer packer = Packer(documents, sizes, length)
    cdef Py_ssize_t i
    cdef int64_t start, size
    if not 0 <= used < length:
        raise ValueError("the first row has no room")
    with nogil:
        for i in range(sizes.shape[0]):
            start = 0
            while start < sizes[i]:
                size = min(sizes[i] - start, length - used)
                packer.add(documents[i], start, size)
                start, used = start + size, (used + size) % length
                if not used:
                    packer.end_row()
    return packer.segments.array(SEGMENT), packer.ends.array(INT64)


def fill_rows(
    segments, const int64_t[::1] ends not None, size_t length, tokens, const int64_t[::1] offsets not None,
    const int64_t[::1] owners not None, bytes pad not None, bytes eos not None,
):
    """Return the bytes of some rows, with their segment ids and positions. None if a document is too short.

    Row `i` has the segments from `ends[i]` to `ends[i + 1]`. Segment `j` is of the document that has the
    `tokens` from `offsets[owners[j]]` on. `pad` is one token, and `eos` one or none.
    """
    cdef Borrowed held = borrow(segments), source = borrow(tokens)
    cdef size_t item = len(pad), rows = max(ends.shape[0] - 1, 0), row, used, j, at, size
    cdef Span eos_token = span_of_bytes(eos), pad_token = span_of_bytes(pad), document
    cdef size_t count = held.span.n // sizeof(Segment), documents = max(offsets.shape[0] - 1, 0)
    if not item or eos_token.n not in (0, item) or length > LONGEST_ROW or <double>rows * item > 2e10:
        raise ValueError("a token has at least a byte, and a row up to 2**24 tokens")
    cdef Buffer values = Buffer(), ids = Buffer(), positions = Buffer()
    cdef uint8_t* out = vec_extend(&values.vec, rows * length * item)
    cdef int32_t* id_out = <int32_t*>vec_extend(&ids.vec, rows * length * 4)
    cdef int32_t* position_out = <int32_t*>vec_extend(&positions.vec, rows * length * 4)
    cdef Segment segment
    cdef int32_t number
    for row in range(rows):
        used = 0
        for j in range(<size_t>ends[row], <size_t>ends[row + 1]):
            if j >= min(count, <size_t>owners.shape[0]) or <size_t>owners[j] >= documents:
                raise ValueError("a row has a segment or a document that is not there")
            memcpy(&segment, held.span.p + j * sizeof(Segment), sizeof(Segment))
            at = offsets[owners[j]]
            span_within(source.span, at * item, (offsets[owners[j] + 1] - at) * item, &document)
            at, size = segment.start * item, segment.size * item
            if segment.size > length - used or at > document.n or at + size > document.n + eos_token.n:
                return None
            if at + size > document.n:
                size -= item
                memcpy(out + used * item + size, eos_token.p, item)
            if size:
                memcpy(out + used * item, document.p + at, size)
            number = <int32_t>(j - ends[row] + 1)
            for at in range(segment.size):
                id_out[used + at], position_out[used + at] = number, <int32_t>at
            used += segment.size
        for at in range(used, length):
            memcpy(out + at * item, pad_token.p, item)
            id_out[at] = position_out[at] = 0
        out, id_out, position_out = out + length * item, id_out + length, position_out + length
    return values.array(np.uint8), ids.array(np.int32), positions.array(np.int32)
