# Writes the Example wire format. A record is first drafted as a list of entries, so that every length is
# known before the first byte is written, and a large value is copied once.

cdef enum:
    MESSAGE_LIMIT = 0x7fffffff    # Protobuf parses no longer message.

ctypedef struct DraftValue:
    Kind kind
    bint wrapped                # The data lacks its tag and length: packed numbers, or one bytes value.
    const uint8_t* borrowed     # The data, or NULL if it lies in the draft's scratch, at `at`.
    size_t at
    size_t n

ctypedef struct DraftEntry:
    Span name
    DraftValue value            # For a feature list, the whole FeatureList message.
    size_t size
    bint is_list

ctypedef struct Draft:
    Vec entries
    Vec scratch
    size_t sizes[2]             # Of the Features and the FeatureLists message.
    bint is_sequence


class MessageTooLarge(ValueError):
    """A record would pass protobuf's limit. The argument is the feature with which it does."""


cdef inline size_t delimited_size(size_t n) noexcept nogil:
    cdef size_t size = n + 2
    while n > 0x7f:
        n >>= 7
        size += 1
    return size


cdef inline uint8_t* emit_varint(uint8_t* out, uint64_t value) noexcept nogil:
    while value > 0x7f:
        out[0] = <uint8_t>(value | 0x80)
        value >>= 7
        out += 1
    out[0] = <uint8_t>value
    return out + 1


cdef inline uint8_t* emit_head(uint8_t* out, uint8_t tag, size_t n) noexcept nogil:
    out[0] = tag
    return emit_varint(out + 1, n)


cdef inline uint8_t* emit_span(uint8_t* out, Span data) noexcept nogil:
    copy_short(out, data)
    return out + data.n


cdef inline int append_varint(Vec* vec, int64_t value) except -1 nogil:
    cdef uint8_t* end = emit_varint(vec_extend(vec, 10), <uint64_t>value)
    vec.n = end - vec.p
    return 0


cdef inline int append_delimited(Vec* vec, Span data) except -1 nogil:
    emit_span(emit_head(vec_extend(vec, delimited_size(data.n)), TAG_1, data.n), data)
    return 0


cdef inline DraftValue value_borrowed(Kind kind, Span data) noexcept nogil:
    return DraftValue(kind, kind == KIND_BYTES or data.n > 0, data.p, 0, data.n)


cdef inline DraftValue value_since(Draft* draft, Kind kind, size_t at) noexcept nogil:
    """Return the value whose data has been appended to the scratch from `at` on."""
    return DraftValue(kind, kind != KIND_BYTES and draft.scratch.n > at, NULL, at, draft.scratch.n - at)


cdef inline Span value_data(Draft* draft, DraftValue* value) noexcept nogil:
    return span_at(value.borrowed if value.borrowed != NULL else draft.scratch.p + value.at, value.n)


cdef inline size_t value_list_size(DraftValue* value) noexcept nogil:
    return delimited_size(value.n) if value.wrapped else value.n


cdef inline size_t value_size(DraftValue* value) noexcept nogil:
    """Return the size of the value's Feature message."""
    return value.n if value.kind == KIND_NONE else delimited_size(value_list_size(value))


cdef inline uint8_t* emit_value_head(uint8_t* out, uint8_t tag, DraftValue* value) noexcept nogil:
    """Write all of a field that holds the value's Feature message, except the data."""
    out = emit_head(out, tag, value_size(value))
    if value.kind != KIND_NONE:
        out = emit_head(out, <int>value.kind << 3 | WIRE_LENGTH, value_list_size(value))
        if value.wrapped:
            out = emit_head(out, TAG_1, value.n)
    return out


cdef inline void draft_clear(Draft* draft) noexcept nogil:
    draft.entries.n = draft.scratch.n = draft.sizes[0] = draft.sizes[1] = 0


cdef inline void draft_free(Draft* draft) noexcept nogil:
    free(draft.entries.p)
    free(draft.scratch.p)


cdef int draft_step(Draft* draft, DraftValue value) except -1 nogil:
    """Turn the latest value into one step of a feature list, at the end of the scratch."""
    cdef size_t head = delimited_size(value_size(&value)) - value.n
    cdef uint8_t* start
    if value.borrowed != NULL:
        start = vec_extend(&draft.scratch, head + value.n)
        emit_span(start + head, value_data(draft, &value))
    else:
        start = vec_extend(&draft.scratch, head) - value.n
        memmove(start + head, start, value.n)
    emit_value_head(start, TAG_1, &value)
    return 0


cdef inline DraftValue steps_since(Draft* draft, size_t at) noexcept nogil:
    return DraftValue(KIND_NONE, False, NULL, at, draft.scratch.n - at)


cdef inline size_t draft_size(Draft* draft) noexcept nogil:
    return delimited_size(draft.sizes[0]) + (delimited_size(draft.sizes[1]) if draft.is_sequence else 0)


cdef inline int draft_add(Draft* draft, Span name, DraftValue value, bint is_list) except -1 nogil:
    cdef DraftEntry* entry = <DraftEntry*>vec_extend(&draft.entries, sizeof(DraftEntry))
    entry.name = name
    entry.value = value
    entry.is_list = is_list
    entry.size = delimited_size(name.n) + delimited_size(value_size(&value))
    draft.sizes[is_list] += delimited_size(entry.size)
    if draft.sizes[0] + draft.sizes[1] > MESSAGE_LIMIT - 12:
        raise_too_large(name)
    return 0


cdef int raise_too_large(Span name) except -1 with gil:
    raise MessageTooLarge(span_to_str(name))


cdef void draft_emit(Draft* draft, uint8_t* out) noexcept nogil:
    """Write the `draft_size` bytes of the record."""
    cdef DraftEntry* entry
    cdef size_t i
    cdef int part
    for part in range(2 if draft.is_sequence else 1):
        out = emit_head(out, TAG_2 if part else TAG_1, draft.sizes[part])
        for i in range(draft.entries.n // sizeof(DraftEntry)):
            entry = <DraftEntry*>draft.entries.p + i
            if entry.is_list == part:
                out = emit_head(out, TAG_1, entry.size)
                out = emit_span(emit_head(out, TAG_1, entry.name.n), entry.name)
                out = emit_span(emit_value_head(out, TAG_2, &entry.value), value_data(draft, &entry.value))
