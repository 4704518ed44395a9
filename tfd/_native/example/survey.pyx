# Finds out which features a batch of records has, for reading without a spec and for inferring one.

ctypedef struct Tally:
    uint64_t records    # That have the name.
    uint64_t kinds      # One bit for each Kind seen.
    uint64_t fewest
    uint64_t most
    uint64_t last       # Number + 1 of the last record that had the name.
    Pieces value


cdef int tally_feature(Tally* tally, Pieces feature, Vec* scratch) except -1 nogil:
    cdef Values values
    cdef int64_t count = 0
    if not values_open(&values, feature):
        return 0
    if values.kind != KIND_NONE:
        scratch.n = 0
        count = append_values(scratch, &values)
    tally.kinds |= 1 << <int>values.kind
    tally.fewest = min(tally.fewest, <uint64_t>count)
    tally.most = max(tally.most, <uint64_t>count)
    return count >= 0


cdef int tally_steps(Tally* tally, Vec* scratch) except -1 nogil:
    cdef Span body
    cdef Step step
    while True:
        step = pieces_find(&tally.value, TAG_1, &body)
        if step != FOUND:
            return step == DONE
        if not tally_feature(tally, pieces_of(body), scratch):
            return 0


cdef int64_t tally_batch(
    Batch batch, uint32_t map, Interner names, Vec* tallies, Vec* present, Vec* scratch
) except -2 nogil:
    """Returns the number of the first malformed record, or -1. `present` lists one record's tallies."""
    cdef Pieces entries, value
    cdef Span name
    cdef Step step
    cdef Tally* tally
    cdef size_t i, j
    for i in range(batch.count):
        entries = pieces_in(batch.record(i), map)
        present.n = 0
        step = entry_next(&entries, &name, &value)
        if step == DONE and map == MAP_FEATURES and is_other_message(batch.record(i)):
            return i
        while step == FOUND:
            j = names.number(name)
            if j * sizeof(Tally) == tallies.n:
                tally = <Tally*>vec_extend(tallies, sizeof(Tally))
                memset(tally, 0, sizeof(Tally))
                tally.fewest = <uint64_t>-1
            tally = <Tally*>tallies.p + j
            if tally.last != i + 1:
                vec_append64(present, j)
            tally.value, tally.last = value, i + 1
            step = entry_next(&entries, &name, &value)
        if step == MALFORMED:
            return i
        for j in range(present.n // 8):
            tally = <Tally*>tallies.p + load64(present.p + 8 * j)
            tally.records += 1
            if not (
                tally_feature(tally, tally.value, scratch) if map == MAP_FEATURES
                else tally_steps(tally, scratch)
            ):
                return i
    return -1


def survey(Batch batch not None, bint lists):
    """{name: (the kinds seen, the records that have it, the fewest values, the most)} for the batch's
    features, or for the steps of its feature lists. MalformedMessage has the number of a bad record.
    """
    cdef Interner names = Interner(16)
    cdef Block tallies = Block(), present = Block(), scratch = Block()
    cdef uint32_t map = MAP_FEATURE_LISTS if lists else MAP_FEATURES, i
    cdef int64_t bad
    cdef Tally* tally
    with nogil:
        bad = tally_batch(batch, map, names, &tallies.vec, &present.vec, &scratch.vec)
    if bad >= 0:
        raise MalformedMessage(bad)
    found = {}
    for i in range(names.count):
        tally = <Tally*>tallies.vec.p + i
        kinds = [name for bit, name in enumerate(KIND_NAMES) if tally.kinds >> bit & 1]
        found[span_to_str(names.get(i))] = kinds, tally.records, min(tally.fewest, tally.most), tally.most
    return found
