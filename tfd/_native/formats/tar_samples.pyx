# Splits members' names into key and field by either key rule, and groups a stream's members into samples.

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
    """Split by WebDataset's rule: the key as written, and the field in lower case."""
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
    """Split by tfd-utils' rule: the key as a normalized path, and the field as written."""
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
    """Return a member's (key, field), or None if it belongs to no sample."""
    cdef Buffer key = Buffer(), field = Buffer()
    cdef Span text
    owner = key_text(name, &text)
    if owner is None or not split_member_name(text, first_dot, &key.vec, &field.vec):
        return None
    return span_to_str(span_of_vec(&key.vec)), span_to_str(span_of_vec(&field.vec))


def rules_agree(listed, bytes names not None):
    """Return whether both key rules split every name of a listing alike."""
    cdef Borrowed held = borrow(listed)
    cdef const Member* members = <const Member*>held.span.p
    cdef Buffer key = Buffer(), field = Buffer(), other_key = Buffer(), other_field = Buffer()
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


def extend_samples(listed, bytes names not None, size_t first, data, uint64_t offset, dict blank not None,
                   list samples not None):
    """Add members, from number `first` on, to the last of `samples`, or to a new copy of `blank` after it.

    `data` starts at `offset` of the stream. Returns the number of the first member that the caller must
    handle: one that is not a regular file, lies outside `data`, starts an archive or repeats a field.
    """
    cdef Borrowed held = borrow(listed), content = borrow(data)
    cdef const Member* members = <const Member*>held.span.p
    cdef const Member* member
    cdef size_t count = held.span.n // sizeof(Member), i
    cdef Buffer key = Buffer(), field = Buffer()
    cdef Span all_names = span_of_bytes(names), name
    cdef dict sample = samples[len(samples) - 1] if samples else None
    cdef uint64_t start
    for i in range(first, count):
        member = &members[i]
        start = member.header + member.header_size - offset
        if member.kind != ENTRY_FILE or member.starts_archive or member.header < offset:
            return i
        if not range_inside(start, member.size, content.span.n):
            return i
        span_within(all_names, member.text, member.text_size, &name)
        if not split_member_name(name, True, &key.vec, &field.vec):
            continue
        key_name, field_name = span_to_str(span_of_vec(&key.vec)), span_to_str(span_of_vec(&field.vec))
        if sample is None or sample["__key__"] != key_name:
            sample = blank.copy()
            sample["__key__"] = key_name
            samples.append(sample)
        if field_name in sample:
            return i
        sample[field_name] = span_to_bytes(span_at(content.span.p + start, member.size))
    return count
