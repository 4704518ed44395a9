# The protobuf wire format. A Span serves as the cursor, and every read checks what remains of it.

cdef enum:
    WIRE_VARINT = 0
    WIRE_FIXED64 = 1
    WIRE_LENGTH = 2
    WIRE_GROUP = 3
    WIRE_GROUP_END = 4
    WIRE_FIXED32 = 5
    WIRE_MAX_DEPTH = 100
    TAG_1 = 0x0a    # Fields 1 to 3, length-delimited.
    TAG_2 = 0x12
    TAG_3 = 0x1a

cdef enum Status:
    MALFORMED = -1
    DONE = 0
    FOUND = 1


cdef inline bint wire_varint(Span* cursor, uint64_t* value) noexcept nogil:
    cdef size_t i
    cdef uint64_t total = 0
    for i in range(min(cursor.n, <size_t>10)):
        total |= <uint64_t>(cursor.p[i] & 0x7f) << (7 * i)
        if cursor.p[i] < 0x80:
            cursor.p += i + 1
            cursor.n -= i + 1
            value[0] = total
            return True
    return False


cdef inline size_t short_varints(Span* cursor, uint64_t* values, size_t most) noexcept nogil:
    """Read varints for as long as they have up to 4 bytes and the end is not near. Returns how many.

    The ends of all those in 64 bytes are found first, so that none waits for the one before, and no branch
    depends on their sizes, which for tokens are hard to predict.
    """
    cdef const uint8_t* p
    cdef uint64_t ends, word
    cdef size_t count = 0, start = 1, size, i
    while cursor.n >= 68 and start:
        p, ends, start = cursor.p, 0, 0
        for i in range(8):
            ends |= (~load64(p + 8 * i) & 0x8080808080808080ULL) * 0x0002040810204081ULL >> 56 << 8 * i
        while ends and count < most:
            size = trailing_zeros(ends) + 1 - start
            if size > 4:
                break
            word = load32(p + start) & (1ULL << 8 * size) - 1
            values[count] = word & 0x7f | word >> 1 & 0x3f80 | word >> 2 & 0x1fc000 | word >> 3 & 0xfe00000
            ends, start, count = ends & ends - 1, start + size, count + 1
        cursor[0] = span_after(cursor[0], start)
    return count


cdef Status wire_any_field(Span* cursor, uint32_t* tag, Span* body, int depth) noexcept nogil:
    cdef uint64_t value
    cdef uint32_t inner
    cdef const uint8_t* start = cursor.p
    cdef bint ok
    cdef int kind
    if not wire_varint(cursor, &value) or cursor.p - start > 5 or value >> 32 or value < 8:
        return MALFORMED
    tag[0] = <uint32_t>value
    kind = value & 7
    if kind == WIRE_LENGTH:
        ok = wire_varint(cursor, &value) and span_take(cursor, value, body)
    elif kind == WIRE_VARINT:
        body.p = cursor.p
        ok = wire_varint(cursor, &value)
        body.n = cursor.p - body.p
    elif kind == WIRE_FIXED32:
        ok = span_take(cursor, 4, body)
    elif kind == WIRE_FIXED64:
        ok = span_take(cursor, 8, body)
    elif kind == WIRE_GROUP and depth < WIRE_MAX_DEPTH:
        while True:
            if wire_any_field(cursor, &inner, body, depth + 1) != FOUND:
                return MALFORMED
            if inner & 7 == WIRE_GROUP_END:
                break
        ok = inner == tag[0] + 1
    else:
        ok = kind == WIRE_GROUP_END and depth > 0
    return FOUND if ok else MALFORMED


cdef inline size_t wire_expect(Span cursor, uint32_t tag, Span* body) noexcept nogil:
    """Return the next field's total size if it is length-delimited and starts with `tag`, or else 0."""
    cdef uint64_t size
    cdef const uint8_t* start = cursor.p
    if cursor.n < 2 or start[0] != tag:
        return 0
    size = start[1]
    if size < 0x80:
        cursor = span_after(cursor, 2)
    else:
        cursor = span_after(cursor, 1)
        if not wire_varint(&cursor, &size):
            return 0
    if size > cursor.n:
        return 0
    body[0] = span_at(cursor.p, size)
    return cursor.p + size - start


cdef inline Status wire_field(Span* cursor, uint32_t* tag, Span* body) noexcept nogil:
    """Read the next field: its tag, and the bytes of its value."""
    cdef size_t size
    if cursor.n == 0:
        return DONE
    size = wire_expect(cursor[0], TAG_1, body)
    if size == 0:
        return wire_any_field(cursor, tag, body, 0)
    tag[0] = TAG_1
    cursor[0] = span_after(cursor[0], size)
    return FOUND


cdef inline Status wire_find(Span* cursor, uint32_t wanted, Span* body) noexcept nogil:
    """Read on to the next field with the tag `wanted`."""
    cdef uint32_t tag
    cdef Status status
    while True:
        status = wire_field(cursor, &tag, body)
        if status != FOUND or tag == wanted:
            return status


# Walks the fields of a message that may be stored in several pieces, which protobuf merges.
ctypedef struct Pieces:
    Span outer      # The rest of the enclosing message.
    Span piece      # The rest of the current piece.
    uint32_t tag    # The pieces' tag in the enclosing message.


cdef inline Pieces pieces_in(Span outer, uint32_t tag) noexcept nogil:
    cdef Pieces pieces
    pieces.outer = outer
    pieces.piece = span_at(outer.p, 0)
    pieces.tag = tag
    return pieces


cdef inline Pieces pieces_of(Span message) noexcept nogil:
    cdef Pieces pieces = pieces_in(span_at(message.p, 0), 0)
    pieces.piece = message
    return pieces


cdef inline Status pieces_field(Pieces* pieces, uint32_t* tag, Span* body) noexcept nogil:
    cdef Status status
    while pieces.piece.n == 0:
        status = wire_find(&pieces.outer, pieces.tag, &pieces.piece)
        if status != FOUND:
            return status
    return wire_field(&pieces.piece, tag, body)


cdef inline Status pieces_find(Pieces* pieces, uint32_t wanted, Span* body) noexcept nogil:
    cdef uint32_t tag
    cdef Status status
    while True:
        status = pieces_field(pieces, &tag, body)
        if status != FOUND or tag == wanted:
            return status
