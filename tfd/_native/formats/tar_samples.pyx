# From members' names to samples, by either key rule.

cdef inline size_t base_name_start(Span name) noexcept nogil:
    cdef size_t start = name.n
    while start and name.p[start - 1] != b"/":
        start -= 1
    return start


cdef inline bint is_dunder(Span text) noexcept nogil:
    return text.n >= 4 and memcmp(text.p, b"__", 2) == 0 and memcmp(text.p + text.n - 2, b"__", 2) == 0


cdef int append_lowered(Vec* out, Span text) except -1 with gil:
    cdef bytes lowered = span_to_str(text).lower().encode("utf-8", "surrogateescape")
    return vec_append(out, span_of_bytes(lowered))


cdef int split_first_dot(Span name, Vec* key, Vec* field) except -1 nogil:
    """WebDataset's rule: the key as written, and the field in lower case."""
    cdef size_t start = base_name_start(name), i
    cdef const uint8_t* dot = <const uint8_t*>memchr(name.p + start, ord("."), name.n - start)
    cdef const uint8_t* slash = <const uint8_t*>memchr(name.p, ord("/"), name.n)
    if dot == NULL or dot == name.p + start:
        return 0
    cdef Span rest = span_after(name, dot + 1 - name.p)
    if is_dunder(span_at(name.p, name.n if slash == NULL else slash - name.p)) or span_is(rest, "__key__"):
        return 0
    vec_append(key, span_at(name.p, dot - name.p))
    for i in range(rest.n):
        if rest.p[i] >= 0x80:
            field.n = 0
            append_lowered(field, rest)
            break
        vec_extend(field, 1)[0] = rest.p[i] | 0x20 if b"A" <= rest.p[i] <= b"Z" else rest.p[i]
    return field.n <= TAR_MAX_NAME


cdef int split_last_dot(Span name, Vec* key, Vec* field) except -1 nogil:
    """tfd-utils' rule: the key as a tidy path, and the field as written."""
    cdef size_t start = base_name_start(name), dot = name.n, i, part = 0
    while dot > start and name.p[dot - 1] != b".":
        dot -= 1
    if dot <= start + 1 or dot == name.n or (name.p[start] == b"." and name.p[start + 1] == b"_"):
        return 0
    for i in range(start):
        if name.p[i] == b"/":
            if i == 0 or not (i == part or (i == part + 1 and name.p[part] == b".")):
                vec_append(key, span_at(name.p + part, i + 1 - part))
            part = i + 1
    vec_append(key, span_at(name.p + start, dot - 1 - start))
    vec_append(field, span_after(name, dot))
    return 1


cdef inline int split_member_name(Span name, bint first_dot, Vec* key, Vec* field) except -1 nogil:
    """Fill `key` and `field`. Returns 0 if the name belongs to no sample."""
    key.n = field.n = 0
    return split_first_dot(name, key, field) if first_dot else split_last_dot(name, key, field)


def split_name(str name not None, bint first_dot):
    """A member's (key, field), or None if it belongs to no sample."""
    cdef Block key = Block(), field = Block()
    cdef Span text
    owner = key_text(name, &text)
    if owner is None or not split_member_name(text, first_dot, &key.vec, &field.vec):
        return None
    return span_to_str(span_of_vec(&key.vec)), span_to_str(span_of_vec(&field.vec))


def rules_agree(listed, bytes names not None):
    """Whether both key rules split every name of a listing alike."""
    cdef Borrowed held = borrow(listed)
    cdef const Member* members = <const Member*>held.span.p
    cdef Block key = Block(), field = Block(), other_key = Block(), other_field = Block()
    cdef Span all_names = span_of_bytes(names), name
    cdef size_t i
    cdef bint splits, agree = True
    with nogil:
        for i in range(held.span.n // sizeof(Member)):
            span_within(all_names, members[i].text, members[i].text_size, &name)
            splits = split_member_name(name, True, &key.vec, &field.vec)
            agree = (
                splits == split_member_name(name, False, &other_key.vec, &other_field.vec)
                and span_equal(span_of_vec(&key.vec), span_of_vec(&other_key.vec))
                and span_equal(span_of_vec(&field.vec), span_of_vec(&other_field.vec))
            )
            if not agree:
                break
    return agree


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
    cdef Block key = Block(), field = Block(), rows = Block(), out = Block()
    cdef Span all_names = span_of_bytes(names), name
    sample_array, source_array = np.full(count, -1, np.int64), np.empty(count, np.int64)
    cdef int64_t[::1] sample_of = sample_array, sources = source_array
    cdef int64_t[:, ::1] work = np.full((4, count + 1), -1, np.int64)
    cdef int64_t* field_of = &work[0, 0]
    cdef int64_t* following = &work[1, 0]   # By member: the next one of its sample.
    cdef int64_t* first = &work[2, 0]       # By sample: its first member.
    cdef int64_t* placed = &work[3, 0]      # By field: where it last went in the output.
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
                    sample_of[i] = keys.number(span_of_vec(&key.vec))
                    field_of[i] = fields.number(span_of_vec(&field.vec))
        for i in range(count, 0, -1):
            if sample_of[i - 1] >= 0:
                following[i - 1] = first[sample_of[i - 1]]
                first[sample_of[i - 1]] = i - 1

        row = <Row*>vec_extend(&rows.vec, keys.count * sizeof(Row))
        for i in range(keys.count):
            row[i].offset = used
            at = first[i]
            while at >= 0:
                if placed[field_of[at]] < <int64_t>row[i].offset:
                    placed[field_of[at]] = used
                    used += 1
                sources[placed[field_of[at]]] = at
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
