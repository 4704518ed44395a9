# Features as Python objects.

KIND_NAMES = (None, "bytes", "float", "int64")


class MalformedMessage(ValueError):
    """The bytes are not a protobuf message of the expected type."""


cdef inline Kind kind_named(name) except *:
    return <Kind><int>(KIND_NAMES[1:].index(name) + 1)


cdef inline bint found(Step step) except -1:
    if step == MALFORMED:
        raise MalformedMessage("not a valid Example")
    return step == FOUND


cdef inline object run_pop(Kind kind, Span* run):
    """Take the first value off a run."""
    cdef uint64_t number
    cdef Span taken
    if kind == KIND_BYTES:
        wire_take(run, run.n, &taken)
        return span_to_bytes(taken)
    if kind == KIND_FLOAT:
        found(FOUND if wire_take(run, 4, &taken) else MALFORMED)
        return load_float(taken.p)
    found(FOUND if wire_varint(run, &number) else MALFORMED)
    return <int64_t>number


cdef list values_to_list(Values* values):
    cdef Span run
    cdef list items = []
    while found(values_run(values, &run)):
        items.append(run_pop(values.kind, &run))
        while run.n:
            items.append(run_pop(values.kind, &run))
    return items


cdef tuple feature_to_pair(Pieces feature):
    cdef Values values
    found(FOUND if values_open(&values, feature) else MALFORMED)
    return KIND_NAMES[<int>values.kind], values_to_list(&values)


cdef str name_to_str(Span name):
    try:
        return PyUnicode_DecodeUTF8(<const char*>name.p, name.n, NULL)
    except UnicodeDecodeError:
        raise MalformedMessage("a feature's name is not UTF-8") from None


def example_features(payload):
    """{name: (kind, values)} for an Example, or for the context of a SequenceExample."""
    cdef Borrowed held = borrow(payload)
    cdef Pieces entries = pieces_in(held.span, MAP_FEATURES), feature
    cdef Span name
    features = {}
    while found(entry_next(&entries, &name, &feature)):
        features[name_to_str(name)] = feature_to_pair(feature)
    return features


def example_feature_lists(payload):
    """{name: [(kind, values) for each step]} for a SequenceExample."""
    cdef Borrowed held = borrow(payload)
    cdef Pieces entries = pieces_in(held.span, MAP_FEATURE_LISTS), steps
    cdef Span name, feature
    lists = {}
    while found(entry_next(&entries, &name, &steps)):
        pairs = lists[name_to_str(name)] = []
        while found(pieces_find(&steps, TAG_1, &feature)):
            pairs.append(feature_to_pair(pieces_of(feature)))
    return lists
