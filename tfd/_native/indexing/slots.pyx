# Makes the index's hash table: hashes the keys into partitions, then fills each partition's slots.

# A key's hash and the content of its slot, before it is inserted.
ctypedef struct Hashed:
    uint64_t hashed
    uint64_t position
    uint64_t location

HASHED = np.dtype([("hash", "<u8"), ("position", "<u8"), ("place", "<u8")])


def hash_rows(KeyTable table not None, Samples samples, uint64_t start, uint64_t stop, uint64_t partitions):
    """Hash the keys of a range of rows, which are tar samples unless `samples` is None.

    Returns them grouped by partition, and where each group starts.
    """
    cdef Buffer plain = Buffer(), grouped = Buffer()
    cdef uint64_t position, i, offset, count = 0
    cdef Span key
    cdef const Row* row
    if partitions == 0 or stop < start:
        raise ValueError("nothing to hash")
    bounds = np.zeros(partitions + 2, np.int64)
    cdef int64_t[::1] cursor = bounds
    cdef Hashed* hashed = <Hashed*>vec_extend(&plain.vec, (stop - start) * sizeof(Hashed))
    cdef Hashed* ordered
    with nogil:
        for position in range(start, stop):
            if table.key_at(position, &key):
                row = table.row(position)
                hashed[count].hashed = key_hash(key)
                hashed[count].position = position
                offset = row.offset if samples is None or not row.length else samples.members_of(row).header
                hashed[count].location = <uint64_t>row.file << LOW_BITS | offset & LOW_MASK
                cursor[hash_partition(hashed[count].hashed, partitions) + 2] += 1
                count += 1
        # Counted two ahead and filled one ahead, `cursor` ends as the groups' starts.
        for i in range(partitions):
            cursor[i + 2] += cursor[i + 1]
        ordered = <Hashed*>vec_extend(&grouped.vec, count * sizeof(Hashed))
        for i in range(count):
            position = hash_partition(hashed[i].hashed, partitions) + 1
            ordered[cursor[position]] = hashed[i]
            cursor[position] += 1
    return grouped.array(HASHED), bounds[:partitions + 1]


def fill_slots(
    KeyTable table not None,
    uint64_t[::1] slot_words not None,
    entries,
    uint64_t partitions,
    uint8_t[::1] repeats not None,
    uint64_t[::1] hidden not None,
):
    """Put hashed rows, in order of position, into one partition's slots.

    A row whose key is there already replaces the earlier row in its slot. It is marked in the bitmap
    `repeats`, and the row that it hides is counted under its file in `hidden`. Returns False if the slots
    ran out.
    """
    cdef Borrowed held = borrow(entries)
    cdef const Hashed* hashed = <const Hashed*>held.span.p
    cdef uint64_t count = held.span.n // sizeof(Hashed), size = slot_words.shape[0] // 2
    cdef uint64_t i, at, tag, left = 1, file
    cdef Span key
    if size == 0 or <uint64_t>repeats.shape[0] * 8 < table.rows.count:
        raise ValueError("the slots or the bitmap are too small")
    cdef Slot* slots = <Slot*>&slot_words[0]
    with nogil:
        for i in range(count):
            if i + 16 < count:
                prefetch(<uintptr_t>(slots + hash_bucket(hashed[i + 16].hashed, partitions, size)))
            at = hash_bucket(hashed[i].hashed, partitions, size)
            tag = hashed[i].hashed << LOW_BITS
            left = size
            while left and slots[at].entry:
                if (
                    slots[at].entry & ~LOW_MASK == tag
                    and table.key_at(hashed[i].position, &key)
                    and table.key_is((slots[at].entry & LOW_MASK) - 1, key)
                ):
                    bit_set(&repeats[0], hashed[i].position)
                    file = slots[at].location >> LOW_BITS
                    if file < <uint64_t>hidden.shape[0]:
                        hidden[file] += 1
                    break
                at = at + 1 if at + 1 < size else 0
                left -= 1
            if left == 0:
                break
            slots[at].entry = tag | (hashed[i].position + 1)
            slots[at].location = hashed[i].location
    return left != 0
