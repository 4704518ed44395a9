# Finds out which features a batch of records has, for reading without a spec and for inferring one.

# The statistics of one name.
ctypedef struct NameStats:
    uint64_t records    # That have the name.
    uint64_t kinds      # One bit for each Kind seen.
    uint64_t fewest
    uint64_t most
    uint64_t last       # Number + 1 of the last record that had the name.
    Pieces value


cdef int survey_feature(NameStats* stats, Pieces feature, Vec* scratch) except -1 nogil:
    cdef Values values
    cdef int64_t count = 0
    if not values_open(&values, feature):
        return 0
    if values.kind != KIND_NONE:
        scratch.n = 0
        count = append_values(scratch, &values)
    stats.kinds |= 1 << <int>values.kind
    stats.fewest = min(stats.fewest, <uint64_t>count)
    stats.most = max(stats.most, <uint64_t>count)
    return count >= 0


cdef int survey_steps(NameStats* stats, Vec* scratch) except -1 nogil:
    cdef Span body
    cdef Status status
    while True:
        status = pieces_find(&stats.value, TAG_1, &body)
        if status != FOUND:
            return status == DONE
        if not survey_feature(stats, pieces_of(body), scratch):
            return 0


cdef int64_t survey_batch(
    Batch batch, uint32_t map, Interner names, Vec* all_stats, Vec* present, Vec* scratch
) except -2 nogil:
    """Update each name's statistics. Returns the number of the first malformed record, or -1."""
    cdef Pieces entries, value
    cdef Span name
    cdef Status status
    cdef NameStats* stats
    cdef size_t i, j
    for i in range(batch.count):
        entries = pieces_in(batch.record(i), map)
        present.n = 0   # The numbers of the names in this record.
        status = entry_next(&entries, &name, &value)
        if status == DONE and map == MAP_FEATURES and is_other_message(batch.record(i)):
            return i
        while status == FOUND:
            j = names.intern(name)
            if j * sizeof(NameStats) == all_stats.n:
                stats = <NameStats*>vec_extend(all_stats, sizeof(NameStats))
                memset(stats, 0, sizeof(NameStats))
                stats.fewest = <uint64_t>-1
            stats = <NameStats*>all_stats.p + j
            if stats.last != i + 1:
                vec_append64(present, j)
            stats.value, stats.last = value, i + 1
            status = entry_next(&entries, &name, &value)
        if status == MALFORMED:
            return i
        for j in range(present.n // 8):
            stats = <NameStats*>all_stats.p + load64(present.p + 8 * j)
            stats.records += 1
            if not (
                survey_feature(stats, stats.value, scratch) if map == MAP_FEATURES
                else survey_steps(stats, scratch)
            ):
                return i
    return -1


def survey(Batch batch not None, bint lists):
    """Summarize the batch's features, or with `lists` the steps of its feature lists.

    Returns {name: (the kinds seen, the records that have it, the fewest values, the most)}.
    MalformedMessage has the number of a bad record.
    """
    cdef Interner names = Interner(16)
    cdef Buffer all_stats = Buffer(), present = Buffer(), scratch = Buffer()
    cdef uint32_t map = MAP_FEATURE_LISTS if lists else MAP_FEATURES, i
    cdef int64_t bad
    cdef NameStats* stats
    with nogil:
        bad = survey_batch(batch, map, names, &all_stats.vec, &present.vec, &scratch.vec)
    if bad >= 0:
        raise MalformedMessage(bad)
    summary = {}
    for i in range(names.count):
        stats = <NameStats*>all_stats.vec.p + i
        kinds = [name for bit, name in enumerate(KIND_NAMES) if stats.kinds >> bit & 1]
        summary[span_to_str(names.get(i))] = kinds, stats.records, min(stats.fewest, stats.most), stats.most
    return summary
