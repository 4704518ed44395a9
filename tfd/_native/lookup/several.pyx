# One batch from the records of several tables.

cdef int locate_several(
    PyObject** readers, const int64_t* positions, size_t count, Row* rows, Range* ranges
) except -1 nogil:
    cdef size_t i
    cdef uint64_t total = 0
    for i in range(count):
        if i + 2 * PREFETCH_DISTANCE < count:
            (<Records>readers[i + 2 * PREFETCH_DISTANCE]).table.prefetch_row(
                positions[i + 2 * PREFETCH_DISTANCE]
            )
        (<Records>readers[i]).table.require(positions[i])
        rows[i] = (<Records>readers[i]).table.row(positions[i])[0]
        ranges[i].file, ranges[i].offset, ranges[i].at = rows[i].file, rows[i].offset, total
        ranges[i].size, ranges[i].complete = <uint64_t>rows[i].length + FRAME_OVERHEAD, False
        ranges[i].crc_start = FRAME_HEADER if (<Records>readers[i]).verify else 0
        total += ranges[i].size
    for i in range(count):
        (<Records>readers[i]).table.index.check_unchanged()
    return 0


cdef Batch fetch_several(list readers, const int64_t* positions, BatchReads reads):
    cdef size_t count = len(readers), i
    cdef PyObject** each = PySequence_Fast_ITEMS(readers)
    cdef list shards = [(<Records>reader).shards for reader in readers]
    cdef PyObject** owners = PySequence_Fast_ITEMS(shards)
    cdef Buffer row_buffer = Buffer(), range_buffer = Buffer(), data = Buffer()
    cdef Row* rows = <Row*>vec_extend(&row_buffer.vec, count * sizeof(Row))
    cdef Range* ranges = <Range*>vec_extend(&range_buffer.vec, count * sizeof(Range))
    cdef Batch batch = Batch([])
    cdef uint64_t[2] local = [0, 0]
    cdef uint8_t* out
    cdef Prefetched prefetched
    guard_arm()
    with nogil:
        locate_several(each, positions, count, rows, ranges)
        out = vec_extend(&data.vec, ranges[count - 1].at + ranges[count - 1].size)
    for prefetched in () if reads is None else tuple(reads.prefetched):
        for i in range(0 if prefetched is None else count):
            first_file = reads.first_files.get(shards[i])
            if first_file is not None:
                gather_prefetched(prefetched, first_file, &ranges[i], 1, out)
    with nogil:
        gather_local(owners, 1, ranges, count, out, local)
        add_frames(batch, out, rows, ranges, count)
    if batch.count < count:
        return None
    batch.held.append(borrow(data))
    if reads is not None and reads.counter is not None:
        reads.counter.add(local[0], local[1], data.vec.n)
    return batch


def gather_several(
    list tables not None, const int64_t[::1] sources not None, const int64_t[::1] positions not None,
    BatchReads reads=None,
):
    """Read each position through the `reader` of the table that `sources` names, into one Batch.

    None if there are no positions, or one is faulty or is neither local nor read ahead. Each table's own
    `gather` can then read it, recover, or explain the fault.
    """
    cdef list readers = [], known = [None] * len(tables)
    cdef Py_ssize_t i
    if sources.shape[0] != positions.shape[0]:
        raise ValueError("there must be a source for each position")
    try:
        for i in range(sources.shape[0]):
            if <size_t>sources[i] >= <size_t>len(known):
                raise ValueError("there is no such table")
            if known[sources[i]] is None:
                reader = tables[sources[i]].reader
                known[sources[i]] = reader if type(reader) is Records else <Records?>reader.itself()
            readers.append(known[sources[i]])
        return fetch_several(readers, &positions[0], reads) if readers else None
    except FAULTS:
        return None
