# Samples from the adjacent members of a tar stream.

def extend_samples(listed, bytes names not None, size_t first, data, uint64_t offset, dict blank not None,
                   list samples not None):
    """Add members, from number `first` on, to the last of `samples`, or to a new copy of `blank` after it.

    `data` starts at `offset` of the stream. Returns the number of the first member that needs more thought:
    one that is no plain file, lies outside `data`, starts an archive or repeats a field.
    """
    cdef Borrowed held = borrow(listed), content = borrow(data)
    cdef const Member* members = <const Member*>held.span.p
    cdef const Member* member
    cdef size_t count = held.span.n // sizeof(Member), i
    cdef Block key = Block(), field = Block()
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
