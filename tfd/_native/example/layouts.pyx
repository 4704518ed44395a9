# The parser's cache of the layouts of recent records, since the next one is usually laid out alike.

cdef enum:
    CACHED_ENTRIES = 64
    TEMPLATES = 4
    TEMPLATE_WORDS = 256

# Where a wanted name was found in a record.
ctypedef struct Match:
    Pieces value
    Span run
    Kind kind               # Of `run`, if that is known to be all of the feature's values.
    size_t record           # Number + 1 of the last record that had the name.

# What was found at one position in the previous record's map. The head is the entry up to its values: the
# name, and all tags and lengths. An entry with the same head has the same layout, and needs no parsing.
ctypedef struct Layout:
    Span head
    size_t size             # Of the whole entry. 0 if nothing is cached.
    size_t feature          # Where the Feature message starts.
    uint32_t name           # Number + 1, or 0.
    Kind kind               # Of the one run that follows the head; without one, the Feature follows it.

# A whole record. Another of its size that agrees in all of its heads has its features at the same offsets.
ctypedef struct Template:
    Span model              # Empty if nothing is cached.
    Match* matches          # In the model.
    size_t serial           # The model's number + 1.
    size_t missed           # The size of the last record that did not match.
    size_t count
    uint32_t words[TEMPLATE_WORDS]  # Where the 8-byte words start that cover the heads.


cdef inline bint single_run(const Pieces* feature, Kind kind, Span* run) noexcept nogil:
    """Return whether a feature is one list of this kind with one value or one packed run, as most are."""
    cdef Span body
    return (
        feature.outer.n == 0
        and feature.piece.n != 0
        and wire_expect(feature.piece, <uint32_t>kind << 3 | WIRE_LENGTH, &body) == feature.piece.n
        and body.n != 0
        and wire_expect(body, TAG_1, run) == body.n
    )


cdef inline bint layout_fits(const Layout* layout, Span entries) noexcept nogil:
    cdef size_t at = 8, last = layout.head.n - 8
    if layout.size - 1 >= entries.n:
        return False
    cdef uint64_t difference = load64(entries.p) ^ load64(layout.head.p)
    while at < last:
        difference |= load64(entries.p + at) ^ load64(layout.head.p + at)
        at += 8
    return (difference | (load64(entries.p + last) ^ load64(layout.head.p + last))) == 0


cdef inline bint layout_build(Layout* layout, Span entries, Span* name) noexcept nogil:
    """Describe the next entry, if it is a name followed by a value and nothing else."""
    cdef Span entry, feature, run
    cdef Pieces value
    cdef size_t size = wire_expect(entries, TAG_1, &entry), named
    layout.size = 0
    named = wire_expect(entry, TAG_1, name) if size else 0
    if named == 0 or named == entry.n:
        return False
    if wire_expect(span_after(entry, named), TAG_2, &feature) != entry.n - named:
        return False
    layout.kind = KIND_NONE
    layout.feature = feature.p - entries.p
    layout.head = span_at(entries.p, layout.feature)
    value = pieces_of(feature)
    if feature.n and 1 <= feature.p[0] >> 3 <= 3:
        layout.kind = <Kind>(feature.p[0] >> 3)
        if single_run(&value, layout.kind, &run):
            layout.head.n = run.p - entries.p
        else:
            layout.kind = KIND_NONE
    if layout.head.n >= 8:
        layout.size = size
    return layout.size != 0


cdef inline Span span_moved(Span span, uintptr_t shift) noexcept nogil:
    return span_at(<const uint8_t*>(<uintptr_t>span.p + shift), span.n)


cdef inline bint template_fits(const Template* template, Span record) noexcept nogil:
    cdef uint64_t difference = 0
    cdef size_t i
    if template.model.n != record.n or record.n == 0:
        return False
    for i in range(template.count):
        difference |= load64(record.p + template.words[i]) ^ load64(template.model.p + template.words[i])
    return difference == 0


cdef bint template_build(
    Template* template, Span record, const Layout* layouts, size_t entries
) noexcept nogil:
    """Cache a record that consists of one map with these entries, unless they are too many."""
    cdef size_t i, at = 0, head_end, start = record.n
    template.model.n = template.count = 0
    if not 0 < entries <= CACHED_ENTRIES or record.n >> 32:
        return False
    for i in range(entries):
        start -= layouts[i].size
    for i in range(entries):
        head_end = start + layouts[i].head.n
        while at < head_end:
            if template.count == TEMPLATE_WORDS:
                return False
            template.words[template.count] = <uint32_t>min(at, head_end - 8)
            template.count += 1
            at += 8
        at = start = start + layouts[i].size
    template.model = record
    return True
