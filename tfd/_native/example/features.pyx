# Reads the features of Example and SequenceExample messages, in place or as Python objects. Every legal
# encoding is read as the protobuf library does: the last entry of a name wins, lists of one kind
# are concatenated, and a change of kind drops the values before it.

cdef enum Kind:
    KIND_NONE = 0
    KIND_BYTES = 1
    KIND_FLOAT = 2
    KIND_INT64 = 3

KIND_NAMES = (None, "bytes", "float", "int64")

cdef enum:
    MAP_FEATURES = TAG_1        # Example.features and SequenceExample.context
    MAP_FEATURE_LISTS = TAG_2   # SequenceExample.feature_lists
    TAG_ONE_INT = 0x08
    TAG_ONE_FLOAT = 0x0d

# A cursor over the values of one Feature.
ctypedef struct Values:
    Kind kind
    Span values     # The rest of the current list.
    Pieces later    # The rest of the Feature, which may hold more lists.


cdef Status entry_next_any(Pieces* entries, Span* name, Pieces* value) noexcept nogil:
    cdef Span entry, body
    cdef uint32_t tag
    cdef Status status
    cdef bint known, has_value
    while True:
        status = pieces_find(entries, TAG_1, &entry)
        if status != FOUND:
            return status
        name[0] = span_at(entry.p, 0)
        value[0] = pieces_of(name[0])
        known = True
        has_value = False
        while entry.n:
            if wire_field(&entry, &tag, &body) != FOUND:
                return MALFORMED
            if tag == TAG_1:
                name[0] = body
            elif tag != TAG_2:
                known = False   # protobuf keeps such an entry out of the map.
            elif not has_value:
                has_value = True
                value.piece = body
                value.outer = entry
                value.tag = TAG_2
        if known:
            return FOUND


cdef inline Status entry_next(Pieces* entries, Span* name, Pieces* value) noexcept nogil:
    """Read the next entry of a map from names to Features or to FeatureLists."""
    cdef Span entry, key, feature
    cdef size_t size
    if entries.piece.n == 0:
        if entries.outer.n == 0:
            return DONE
        size = wire_expect(entries.outer, entries.tag, &entries.piece)
        entries.outer = span_after(entries.outer, size)
    # Every writer in use stores the name, then the value, and nothing else.
    size = wire_expect(entries.piece, TAG_1, &entry)
    if size and wire_expect(entry, TAG_1, &key):
        entry = span_after(entry, key.p + key.n - entry.p)
        if entry.n and wire_expect(entry, TAG_2, &feature) == entry.n:
            entries.piece = span_after(entries.piece, size)
            name[0] = key
            value[0] = pieces_of(feature)
            return FOUND
    return entry_next_any(entries, name, value)


cdef bint is_other_message(Span record) noexcept nogil:
    """Return whether a record has fields, but no feature or feature list.

    Protobuf skips unknown fields, so another message, such as a TensorBoard event, reads as an empty Example.
    """
    cdef Pieces features = pieces_in(record, MAP_FEATURES), lists = pieces_in(record, MAP_FEATURE_LISTS)
    cdef Pieces value
    cdef Span text
    cdef uint32_t tag
    if entry_next(&features, &text, &value) == FOUND or entry_next(&lists, &text, &value) == FOUND:
        return False
    while record.n:
        if wire_field(&record, &tag, &text) != FOUND or text.n or (tag != TAG_1 and tag != TAG_2):
            return True
    return False


cdef inline Status example_find(Span record, uint32_t map, Span name, Pieces* value) noexcept nogil:
    cdef Pieces entries = pieces_in(record, map), candidate
    cdef Span found
    cdef Status status, result = DONE
    while True:
        status = entry_next(&entries, &found, &candidate)
        if status != FOUND:
            return result if status == DONE else status
        if span_equal(found, name):
            value[0] = candidate
            result = FOUND


cdef inline bint is_list_tag(uint32_t tag) noexcept nogil:
    return tag == TAG_1 or tag == TAG_2 or tag == TAG_3


cdef inline bint values_open(Values* values, Pieces feature) noexcept nogil:
    """Point `values` at the first value of a Feature. False if it is malformed."""
    cdef uint32_t tag
    cdef Span body
    cdef Status status
    values.kind = KIND_NONE
    values.values = span_at(feature.piece.p, 0)
    values.later = pieces_of(values.values)
    if feature.piece.n and feature.outer.n == 0:
        tag = feature.piece.p[0]
        if is_list_tag(tag) and wire_expect(feature.piece, tag, &body) == feature.piece.n:
            values.kind = <Kind>(tag >> 3)
            values.values = body
            return True
    while True:
        status = pieces_field(&feature, &tag, &body)
        if status != FOUND:
            return status == DONE
        if is_list_tag(tag) and tag >> 3 != <uint32_t>values.kind:
            values.kind = <Kind>(tag >> 3)
            values.values = body
            values.later = feature


cdef inline Status values_run(Values* values, Span* run) noexcept nogil:
    """Read one bytes value, or one run of packed numbers, which is never empty."""
    cdef uint32_t tag
    cdef Status status
    while True:
        while values.values.n == 0:
            status = pieces_find(&values.later, (<uint32_t>values.kind << 3) | WIRE_LENGTH, &values.values)
            if status != FOUND:
                return status
        if wire_field(&values.values, &tag, run) != FOUND:
            return MALFORMED
        if values.kind == KIND_BYTES:
            if tag == TAG_1:
                return FOUND
        elif values.kind == KIND_FLOAT:
            if (tag == TAG_1 or tag == TAG_ONE_FLOAT) and run.n:
                return FOUND if run.n % 4 == 0 else MALFORMED
        elif (tag == TAG_1 or tag == TAG_ONE_INT) and run.n:
            return FOUND


cdef inline Status example_values(Span record, Span name, Values* values) noexcept nogil:
    cdef Pieces feature
    cdef Status status = example_find(record, MAP_FEATURES, name, &feature)
    if status == FOUND and not values_open(values, feature):
        return MALFORMED
    return status


cdef inline float load_float(const uint8_t* p) noexcept nogil:
    cdef float value
    memcpy(&value, p, 4)
    return value


cdef inline int64_t append_ints(Vec* out, Span run) except -2 nogil:
    cdef size_t count = 0, i
    cdef uint64_t number
    if run.n <= 2:
        while run.n:
            if not wire_varint(&run, &number):
                return -1
            vec_append64(out, number)
            count += 1
        return count
    for i in range(run.n // 8):
        count += (~load64(run.p + 8 * i) >> 7 & 0x0101010101010101ULL) * 0x0101010101010101ULL >> 56
    for i in range(run.n // 8 * 8, run.n):
        count += run.p[i] < 0x80
    cdef uint64_t* numbers = <uint64_t*>vec_extend(out, 8 * count)
    if count == run.n:
        for i in range(count):
            numbers[i] = run.p[i]
        return count
    for i in range(short_varints(&run, numbers, count), count):
        if not wire_varint(&run, &numbers[i]):
            return -1
    return -1 if run.n else <int64_t>count


cdef inline int64_t append_run(Vec* out, Kind kind, Span run) except -2 nogil:
    if kind == KIND_BYTES:
        (<Span*>vec_extend(out, sizeof(Span)))[0] = run
        return 1
    if kind == KIND_INT64:
        return append_ints(out, run)
    if run.n % 4:
        return -1
    vec_append(out, run)
    return run.n // 4


cdef int64_t append_values(Vec* out, Values* values) except -2 nogil:
    """Append all of a feature's values, and return how many. -1 if they are malformed."""
    cdef Span run
    cdef int64_t count = 0, more
    cdef Status status
    while True:
        status = values_run(values, &run)
        if status != FOUND:
            return count if status == DONE else -1
        more = append_run(out, values.kind, run)
        if more < 0:
            return -1
        count += more


class MalformedMessage(ValueError):
    """The bytes are not a protobuf message of the expected type."""


cdef inline Kind kind_named(name) except *:
    return <Kind><int>(KIND_NAMES[1:].index(name) + 1)


cdef inline bint is_found(Status status) except -1:
    """Return whether the status is FOUND. Raises MalformedMessage if it is MALFORMED."""
    if status == MALFORMED:
        raise MalformedMessage("not a valid Example")
    return status == FOUND


cdef inline object run_pop(Kind kind, Span* run):
    """Take the first value off a run."""
    cdef uint64_t number
    cdef Span taken
    if kind == KIND_BYTES:
        span_take(run, run.n, &taken)
        return span_to_bytes(taken)
    if kind == KIND_FLOAT:
        is_found(FOUND if span_take(run, 4, &taken) else MALFORMED)
        return load_float(taken.p)
    is_found(FOUND if wire_varint(run, &number) else MALFORMED)
    return <int64_t>number


cdef list values_to_list(Values* values):
    cdef Span run
    cdef list items = []
    while is_found(values_run(values, &run)):
        items.append(run_pop(values.kind, &run))
        while run.n:
            items.append(run_pop(values.kind, &run))
    return items


cdef tuple feature_to_pair(Pieces feature):
    cdef Values values
    is_found(FOUND if values_open(&values, feature) else MALFORMED)
    return KIND_NAMES[<int>values.kind], values_to_list(&values)


cdef str name_to_str(Span name):
    try:
        return PyUnicode_DecodeUTF8(<const char*>name.p, name.n, NULL)
    except UnicodeDecodeError:
        raise MalformedMessage("a feature's name is not UTF-8") from None


def example_features(payload, unlike=b""):
    """Return {name: (kind, values)} for an Example, or for the context of a SequenceExample.

    A feature is left out if the record `unlike` stores it in the same place, as the same bytes.
    """
    cdef Borrowed held = borrow(payload), other = borrow(unlike)
    cdef Pieces entries = pieces_in(held.span, MAP_FEATURES), feature
    cdef Pieces twins = pieces_in(other.span, MAP_FEATURES), twin
    cdef Span name, twin_name
    features = {}
    while is_found(entry_next(&entries, &name, &feature)):
        if (
            entry_next(&twins, &twin_name, &twin) != FOUND or feature.outer.n or twin.outer.n
            or not (span_equal(name, twin_name) and span_equal(feature.piece, twin.piece))
        ):
            features[name_to_str(name)] = feature_to_pair(feature)
        elif features:  # Of a repeated name, the last counts.
            features.pop(name_to_str(name), None)
    return features


def example_feature_lists(payload):
    """Return {name: [(kind, values) for each step]} for a SequenceExample."""
    cdef Borrowed held = borrow(payload)
    cdef Pieces entries = pieces_in(held.span, MAP_FEATURE_LISTS), steps
    cdef Span name, feature
    lists = {}
    while is_found(entry_next(&entries, &name, &steps)):
        pairs = lists[name_to_str(name)] = []
        while is_found(pieces_find(&steps, TAG_1, &feature)):
            pairs.append(feature_to_pair(pieces_of(feature)))
    return lists
