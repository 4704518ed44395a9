# Makes the index's rows and key text, from TFRecord records or from the members of a tar file.

cdef uint64_t KEY_TEXT_LIMIT = 0xFFFFFFFFULL


cdef int append_record_key(Vec* text, Span record, Span name) except -1 nogil:
    """Append the first value of a feature as key text, and a zero byte. Appends nothing if there is none."""
    cdef Values values
    cdef Span run
    cdef uint64_t number
    if example_values(record, name, &values) != FOUND or values_run(&values, &run) != FOUND:
        return 0
    if values.kind == KIND_BYTES:
        vec_append(text, run)
    elif values.kind == KIND_INT64:
        if not wire_varint(&run, &number):
            return 0
        append_int_key(text, <int64_t>number)
    else:
        append_float_key(text, load_float(run.p))
    vec_extend(text, 1)[0] = 0
    return 1


def index_frames(data, const int64_t[:, ::1] spans, uint64_t offset, bytes key_name):
    """Make the rows and key text for the output of `split_frames`. `data` starts at `offset` of its file.

    Each `key_end` counts from the start of this text. The caller checks that the file's text fits in one.
    """
    cdef Borrowed held = borrow(data)
    cdef Buffer rows = Buffer(), text = Buffer()
    cdef bint keyed = key_name is not None
    cdef Span name = span_of_bytes(key_name or b""), payload
    cdef Py_ssize_t i
    if spans.shape[1] != 2:
        raise ValueError("spans are rows of start and size")
    cdef Row* row = <Row*>vec_extend(&rows.vec, spans.shape[0] * sizeof(Row))
    with nogil:
        for i in range(spans.shape[0]):
            span_within(held.span, spans[i, 0], <uint64_t>spans[i, 1] + 4, &payload)
            span_within(held.span, spans[i, 0], spans[i, 1], &payload)
            if keyed:
                append_record_key(&text.vec, payload, name)
            row[i].offset = offset + spans[i, 0] - FRAME_HEADER
            row[i].length = <uint32_t>payload.n
            row[i].crc = load32(payload.p + payload.n)
            row[i].file = 0
            row[i].key_end = <uint32_t>text.vec.n
    return rows.array(ROW), text.array(np.uint8)


def group_members(listed, bytes names not None, bint first_dot, const uint8_t[::1] excluded not None):
    """Merge a listing's members into samples, in order of first appearance, leaving out `excluded` ones.

    Returns the index's (rows, keys, members, fields) for this file; then the listing's number for each of
    those members, and the sample of each listed member, or -1. Within one archive a later member replaces
    an earlier one of the same key and field; archives joined by `cat` share no samples.
    """
    cdef Borrowed held = borrow(listed)
    cdef const Member* members = <const Member*>held.span.p
    cdef size_t count = held.span.n // sizeof(Member), i, j, used = 0
    if count >> 31 or <size_t>excluded.shape[0] != count:
        raise OverflowError("too many members in one file")
    cdef Interner keys = Interner(count), fields = Interner(count)
    cdef Buffer key = Buffer(), field = Buffer(), rows = Buffer(), out = Buffer()
    cdef Span all_names = span_of_bytes(names), name
    sample_array, source_array = np.full(count, -1, np.int64), np.empty(count, np.int64)
    cdef int64_t[::1] sample_of = sample_array, sources = source_array
    cdef int64_t[:, ::1] work = np.full((4, count + 1), -1, np.int64)
    cdef int64_t* field_of = &work[0, 0]
    cdef int64_t* following = &work[1, 0]   # By member: the next one of its sample.
    cdef int64_t* first = &work[2, 0]       # By sample: its first member.
    cdef int64_t* output_at = &work[3, 0]      # By field: where it last went in the output.
    cdef int64_t at
    cdef Row* row
    cdef Member* kept
    with nogil:
        for i in range(count):
            if members[i].starts_archive:
                keys.first = keys.count
            span_within(all_names, members[i].text, members[i].text_size, &name)
            if members[i].kind <= ENTRY_SPARSE and not excluded[i]:
                if split_member_name(name, first_dot, &key.vec, &field.vec):
                    sample_of[i] = keys.intern(span_of_vec(&key.vec))
                    field_of[i] = fields.intern(span_of_vec(&field.vec))
        for i in range(count, 0, -1):
            if sample_of[i - 1] >= 0:
                following[i - 1] = first[sample_of[i - 1]]
                first[sample_of[i - 1]] = i - 1

        row = <Row*>vec_extend(&rows.vec, keys.count * sizeof(Row))
        for i in range(keys.count):
            row[i].offset = used
            at = first[i]
            while at >= 0:
                if output_at[field_of[at]] < <int64_t>row[i].offset:
                    output_at[field_of[at]] = used
                    used += 1
                sources[output_at[field_of[at]]] = at
                at = following[at]
            row[i].length = <uint32_t>(used - row[i].offset)
            row[i].key_end = <uint32_t>keys.start(i + 1)
            row[i].file = row[i].crc = 0
            kept = <Member*>vec_extend(&out.vec, row[i].length * sizeof(Member))
            for j in range(row[i].length):
                at = sources[row[i].offset + j]
                kept[j] = members[at]
                kept[j].text = <uint32_t>fields.start(field_of[at])
                kept[j].text_size = <uint16_t>fields.get(field_of[at]).n
                kept[j].starts_archive = 0
                row[i].crc = tfd_crc32c(row[i].crc, <const uint8_t*>&kept[j].crc, 4)
    if keys.text.vec.n > KEY_TEXT_LIMIT or fields.text.vec.n > KEY_TEXT_LIMIT:
        raise OverflowError("too much key text in one file")
    return (
        rows.array(ROW), keys.text.array(np.uint8), out.array(MEMBER), fields.text.array(np.uint8),
        source_array[:used], sample_array,
    )
