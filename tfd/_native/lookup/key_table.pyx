# The index's tables: position -> row, position -> key, key -> position. See docs/internals/index-format.md.

ctypedef struct Row:
    uint64_t offset
    uint32_t length
    uint32_t crc
    uint32_t file
    uint32_t key_end

ctypedef struct Slot:
    uint64_t entry      # The hash's low 24 bits, then position + 1 in 40 bits. 0 if the slot is empty.
    uint64_t location   # The file in 24 bits, then the offset in 40: enough to prefetch by.

ctypedef struct Section:
    uint64_t offset
    uint64_t count

# A search for one key, in steps, so that callers can prefetch between them.
ctypedef struct Probe:
    uint64_t tag
    uint64_t first
    uint64_t size
    uint64_t at
    uint64_t left

cdef enum:
    LOW_BITS = 40
    KEY_GROUP = 16

cdef uint64_t LOW_MASK = (1ULL << 40) - 1

ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("crc", "<u4"), ("file", "<u4"), ("key_end", "<u4")])
SLOT = np.dtype([("entry", "<u8"), ("place", "<u8")])


cdef inline uint64_t hash_partition(uint64_t hashed, uint64_t partitions) noexcept nogil:
    return mul_high(hashed, partitions)


cdef inline uint64_t hash_bucket(uint64_t hashed, uint64_t partitions, uint64_t slots) noexcept nogil:
    return mul_high(hashed * partitions, slots)


cdef Section section_in(IndexMap index, extent, uint64_t item) except *:
    cdef Section section
    cdef uint64_t size
    section.offset, size = extent
    if section.offset % 8 or size % item or not range_inside(section.offset, size, index.body):
        raise IndexFault("a section lies outside the index")
    section.count = size // item
    return section


@cython.final
cdef class KeyTable:
    """Reads the sections of one table, each given as (offset, size in bytes)."""

    cdef IndexMap index
    cdef Section rows, text, text_starts, slots, partitions, repeats
    cdef uint64_t text_per_row  # The mean, in 65536ths of a byte, to guess where a key's text is.
    cdef uint64_t members_offset, members_per_row   # The same for a tar sample's members.
    cdef uint64_t typical_size  # Of a record, to guess where one ends before its row is loaded.

    def __cinit__(
        self, IndexMap index not None, rows, keys, key_starts, slots=(0, 0), partitions=(0, 0), repeats=(0, 0)
    ):
        self.index = index
        self.rows = section_in(index, rows, sizeof(Row))
        self.text = section_in(index, keys, 1)
        self.text_starts = section_in(index, key_starts, 8)
        self.slots = section_in(index, slots, sizeof(Slot))
        self.partitions = section_in(index, partitions, 8)
        self.repeats = section_in(index, repeats, 1)
        self.text_per_row = (self.text.count << 16) // (self.rows.count or 1)

    cdef inline const uint8_t* item(self, Section section, uint64_t i, uint64_t size) except NULL nogil:
        if i >= section.count:
            index_fault()
        return self.index.at(section.offset + i * size, size)

    cdef inline const Row* row(self, uint64_t position) except NULL nogil:
        return <const Row*>self.item(self.rows, position, sizeof(Row))

    cdef inline void prefetch_row(self, uint64_t position) noexcept nogil:
        cdef uintptr_t address = <uintptr_t>self.index.base + self.rows.offset + position * sizeof(Row)
        prefetch(address - 8)
        prefetch(address + sizeof(Row) - 1)

    cdef inline void prefetch_key(self, uint64_t position) noexcept nogil:
        self.prefetch_row(position)
        prefetch(<uintptr_t>self.index.base + self.text.offset + (position * self.text_per_row >> 16))
        cdef uintptr_t members = (
            <uintptr_t>self.index.base + self.members_offset + (position * self.members_per_row >> 16)
        )
        prefetch(members)
        prefetch(members + 64)

    cdef inline int key_at(self, uint64_t position, Span* key) except -1 nogil:
        """Point `key` at a row's key. Returns 0 if it has none."""
        cdef Row row = self.row(position)[0], before
        cdef uint64_t start = 0, base = load64(self.item(self.text_starts, row.file, 8))
        if position:
            before = self.row(position - 1)[0]
            if before.file == row.file:
                start = before.key_end
        if row.key_end == start:
            return 0
        if row.key_end < start or not range_inside(base, row.key_end, self.text.count):
            index_fault()
        key.n = row.key_end - start - 1
        key.p = self.index.at(self.text.offset + base + start, key.n)
        return 1

    cdef inline int key_is(self, uint64_t position, Span key) except -1 nogil:
        cdef Span stored
        return self.key_at(position, &stored) and span_equal(stored, key)

    cdef inline int probe_start(self, Probe* probe, Span key) except -1 nogil:
        cdef uint64_t hashed = key_hash(key), partition, end
        probe.left = 0
        if self.partitions.count < 2:
            return 0
        partition = hash_partition(hashed, self.partitions.count - 1)
        probe.first = load64(self.item(self.partitions, partition, 8))
        end = load64(self.item(self.partitions, partition + 1, 8))
        if end < probe.first or end > self.slots.count:
            index_fault()
        probe.size = probe.left = end - probe.first
        probe.at = hash_bucket(hashed, self.partitions.count - 1, probe.size)
        probe.tag = hashed << LOW_BITS
        cdef uintptr_t address = (
            <uintptr_t>self.index.base + self.slots.offset + (probe.first + probe.at) * sizeof(Slot)
        )
        prefetch(address)
        prefetch(address + 64)
        return 0

    cdef inline int64_t probe_next(self, Probe* probe, uint64_t* location) except -2 nogil:
        """Return the next position whose hash may be the key's, or -1."""
        cdef Slot slot
        while probe.left:
            slot = (<const Slot*>self.item(self.slots, probe.first + probe.at, sizeof(Slot)))[0]
            if slot.entry & LOW_MASK == 0:
                break
            probe.left -= 1
            probe.at = probe.at + 1 if probe.at + 1 < probe.size else 0
            if slot.entry & ~LOW_MASK == probe.tag:
                location[0] = slot.location
                return (slot.entry & LOW_MASK) - 1
        return -1

    cdef inline int64_t locate(self, Span key, Shards shards) except -2 nogil:
        """Return a key's position, or -1. Its record is prefetched from `shards`, unless that is None.

        The row, the key text and the record are prefetched together, so that a lookup waits for memory
        twice instead of four times.
        """
        cdef Probe probe
        cdef uint64_t location
        cdef int64_t position
        self.probe_start(&probe, key)
        while True:
            position = self.probe_next(&probe, &location)
            if position < 0:
                break
            if shards is not None:
                shards.prefetch(location >> LOW_BITS, location & LOW_MASK, 256)
                if self.typical_size > 256:
                    shards.prefetch(location >> LOW_BITS, (location & LOW_MASK) + self.typical_size - 64, 64)
            self.prefetch_key(position)
            if self.key_is(position, key):
                break
        self.index.check_unchanged()
        return position

    cdef inline int64_t position_of(self, key, Shards shards) except -2:
        cdef Span text
        owner = key_text(key, &text)
        guard_arm()
        return -1 if owner is None else self.locate(text, shards)

    cdef Buffer positions_of(self, list keys, Shards shards):
        """Find keys in groups, whose slots, and then whose rows, are fetched from memory side by side."""
        cdef Buffer positions = Buffer()
        cdef Span texts[KEY_GROUP]
        cdef Probe probes[KEY_GROUP]
        cdef uint64_t location
        cdef int64_t position
        cdef Py_ssize_t start, i
        cdef list owners
        for start in range(0, len(keys), KEY_GROUP):
            owners = keys[start:start + KEY_GROUP]
            for i in range(len(owners)):
                owners[i] = key_text(owners[i], &texts[i])
            guard_arm()
            for i in range(len(owners)):
                probes[i].left = 0
                if owners[i] is not None:
                    self.probe_start(&probes[i], texts[i])
            for i in range(len(owners)):
                position = self.probe_next(&probes[i], &location)
                if position >= 0:
                    self.prefetch_key(position)
                    if shards is not None and start == 0:
                        shards.prefetch(location >> LOW_BITS, location & LOW_MASK, 256)
            for i in range(len(owners)):
                vec_append64(&positions.vec, -1 if owners[i] is None else self.locate(texts[i], None))
        return positions

    cdef inline int require(self, int64_t position) except -1 nogil:
        if <uint64_t>position >= self.rows.count:
            with gil:
                raise IndexError(f"position {position} is outside a dataset of {self.rows.count} records")
        return 0

    def find(self, key, /):
        """Return the position of the last record with this key, or -1."""
        return self.position_of(key, None)

    def find_all(self, list keys not None):
        """Return an array with the result of `find` for each key."""
        return self.positions_of(keys, None).array(INT64)

    def place(self, int64_t position):
        """Return a row's (file, offset, length, crc)."""
        self.require(position)
        guard_arm()
        cdef Row row = self.row(position)[0]
        self.index.check_unchanged()
        return row.file, row.offset, row.length, row.crc

    def key(self, int64_t position):
        """Return a row's key, or None."""
        cdef Span text
        self.require(position)
        guard_arm()
        key = span_to_str(text) if self.key_at(position, &text) else None
        self.index.check_unchanged()
        return key

    def keys(self, const int64_t[::1] positions not None):
        """Return the key, or None, at each position."""
        cdef Py_ssize_t i
        cdef Span text
        cdef list keys = []
        guard_arm()
        for i in range(positions.shape[0]):
            if i + 8 < positions.shape[0]:
                self.prefetch_key(positions[i + 8])
            self.require(positions[i])
            keys.append(span_to_str(text) if self.key_at(positions[i], &text) else None)
        self.index.check_unchanged()
        return keys

    def distinct_keys(self, uint64_t start, uint64_t stop):
        """Return the keys of a range of rows, except those that an earlier row has too."""
        cdef Span text
        cdef uint64_t position
        cdef list keys = []
        guard_arm()
        for position in range(start, min(stop, self.rows.count)):
            if self.repeats.count and bit_test(self.item(self.repeats, position >> 3, 1), position & 7):
                continue
            if self.key_at(position, &text):
                keys.append(span_to_str(text))
        self.index.check_unchanged()
        return keys
