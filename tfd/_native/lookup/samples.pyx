# Tar samples, by position or key. Tar has no checksum on its data, so a read checks the member's headers
# against the index, after copying, and that the file still reaches the member's end.

cdef enum:
    ONE_READ_LIMIT = 4 << 20    # Members are read together up to this size, and then copied apart.
    ONE_READ_GAP = 4096         # The bytes for each member that such a read may waste.

cdef uint64_t MAX_INFLATED = 0xFFFFFFFFULL


cdef inline uint64_t member_extent(const Member* member) noexcept nogil:
    return member.header_size + member.stored


cdef object member_content(const uint8_t* entry, const Member* member):
    """Return a member's content from its headers and data, or MISMATCH if the headers have changed."""
    if member.kind == ENTRY_SPARSE:
        stored = copy_out(span_at(entry, member_extent(member)))
        if crc32c(stored[:member.header_size]) != member.crc:
            return MISMATCH
        try:
            return expand_sparse(stored, MAX_INFLATED)
        except ValueError:
            return MISMATCH
    content = copy_out(span_at(entry + member.header_size, member.stored))
    return content if tfd_crc32c(0, entry, member.header_size) == member.crc else MISMATCH


cdef object member_values(
    Shards shards, const Member* members, size_t count, const Row* rows, const int64_t* owners,
    const int64_t* positions, bint copy, BatchReads reads,
):
    cdef Buffer range_buffer = Buffer(), span_buffer = Buffer()
    cdef Range* ranges = <Range*>vec_extend(&range_buffer.vec, count * sizeof(Range))
    cdef Span* spans = <Span*>vec_extend(&span_buffer.vec, count * sizeof(Span))
    cdef const uint8_t* entry
    cdef size_t i
    for i in range(count):
        if members[i].stored >> 61:
            index_fault()
        ranges[i].file, ranges[i].offset = rows[owners[i]].file, members[i].header
        ranges[i].size, ranges[i].crc_start = member_extent(&members[i]), 0
    cdef Gathering gathering = Gathering(shards, reads)
    cdef Buffer data = gathering.buffer
    with nogil:
        gathering.read(ranges, count)
        for i in range(count):
            if ranges[i].complete:
                ranges[i].crc = tfd_crc32c(0, data.vec.p + ranges[i].at, members[i].header_size)
    gathering.finish()
    expanded = []
    for i in range(count):
        entry = data.vec.p + ranges[i].at
        if not ranges[i].complete or ranges[i].crc != members[i].crc:
            raise ReadFault(positions[owners[i]])
        spans[i] = span_at(entry + members[i].header_size, members[i].stored)
        if members[i].kind == ENTRY_SPARSE:
            expanded.append(member_content(entry, &members[i]))
            if expanded[len(expanded) - 1] is MISMATCH:
                raise ReadFault(positions[owners[i]])
            spans[i] = span_of_bytes(expanded[len(expanded) - 1])
    return spans_to_objects(spans, count, None if copy else [borrow(data)])


@cython.final
cdef class Samples(Reader):
    """Reads the tar samples that `table` describes from `shards`. Sections are (offset, size)."""

    cdef Section members, member_starts, fields, field_starts

    def __cinit__(
        self, KeyTable table not None, Shards shards not None, members, member_starts, fields, field_starts,
        recover=None,
    ):
        self.table = table
        self.shards = shards
        self.recover = recover
        self.members = section_in(table.index, members, sizeof(Member))
        self.member_starts = section_in(table.index, member_starts, 8)
        self.fields = section_in(table.index, fields, 1)
        self.field_starts = section_in(table.index, field_starts, 8)
        table.members_offset = self.members.offset
        table.members_per_row = (self.members.count * sizeof(Member) << 16) // (table.rows.count or 1)

    cdef inline const Member* members_of(self, const Row* row) except NULL nogil:
        cdef uint64_t first = load64(self.table.item(self.member_starts, row.file, 8)) + row.offset
        if not range_inside(first, row.length, self.members.count):
            index_fault()
        return <const Member*>self.table.index.at(
            self.members.offset + first * sizeof(Member), row.length * sizeof(Member)
        )

    cdef inline int field_of(self, const Row* row, const Member* member, Span* field) except -1 nogil:
        cdef uint64_t start = load64(self.table.item(self.field_starts, row.file, 8)) + member.text
        if not range_inside(start, member.text_size, self.fields.count) or member.stored >> 62:
            index_fault()
        field.n = member.text_size
        field.p = self.table.index.at(self.fields.offset + start, field.n)
        return 0

    cdef inline int64_t find_field(self, const Row* row, const Member* members, Span name) except -2 nogil:
        cdef Span field
        cdef uint32_t i
        for i in range(row.length):
            self.field_of(row, &members[i], &field)
            if span_equal(field, name):
                return i
        return -1

    cdef inline int64_t find_first(self, const Row* row, const Member* members, list names) except -2:
        cdef int64_t found = -1
        for name in names:
            found = self.find_field(row, members, span_of_bytes(<bytes?>name))
            if found >= 0:
                break
        return found

    cdef object read_mapped(self, uint32_t file, const Member* member):
        cdef Shard* shard = self.shards.get(file)
        cdef uint64_t size = member_extent(member), began = 0, page
        cdef const uint8_t* entry = shard_view_strict(shard, member.header, size)
        if entry == NULL:
            return MISMATCH
        # Prefetching the start of each page lets the page-table walks overlap.
        for page in range(1, min(size // 4096 + 2, <uint64_t>5)):
            self.shards.prefetch(file, (member.header & ~(<uint64_t>4095)) + 4096 * page, 1024)
        self.shards.prefetch(file, member.header, min(size, <uint64_t>1024))
        if size >= LARGE_FRAME or (size > page_size and self.shards.should_time_read()):
            began = self.shards.begin_large_read(shard, member.header, size)
        content = member_content(entry, member)
        if began:
            self.shards.end_large_read(began, size)
        return content if shard_view_valid(shard) else MISMATCH

    cdef Buffer read_range(self, uint32_t file, uint64_t offset, uint64_t size):
        """Read a range without the mapping. None if the file ends first."""
        cdef Buffer buffer = Buffer()
        cdef uint8_t* out = vec_extend(&buffer.vec, size)
        cdef bint complete
        with nogil:
            complete = self.shards.read(file, out, offset, size)
        return buffer if complete else None

    cdef bytes content(self, int64_t position, uint32_t file, Member member):
        cdef Buffer buffer
        self.table.index.check_unchanged()
        content = self.read_mapped(file, &member)
        if content is MISMATCH:
            buffer = self.read_range(file, member.header, member_extent(&member))
            if buffer is not None:
                content = member_content(buffer.vec.p, &member)
        if content is MISMATCH:
            raise ReadFault(position)
        return content

    cdef dict fetch(self, int64_t position, dict sample):
        cdef Row row = self.table.row(position)[0]
        cdef const Member* members = self.members_of(&row)
        cdef Member member
        cdef Span field
        cdef uint64_t start = <uint64_t>-1, end = 0, wanted = 0, at
        cdef uint32_t i
        cdef Buffer buffer = None
        if row.length > 1 and shard_view(self.shards.get(row.file), 0, 0) == NULL:
            for i in range(row.length):
                start = min(start, members[i].header)
                end = max(end, members[i].header + member_extent(&members[i]))
                wanted += member_extent(&members[i]) + ONE_READ_GAP
            if start < end and end - start <= min(wanted, <uint64_t>ONE_READ_LIMIT):
                buffer = self.read_range(row.file, start, end - start)
        for i in range(row.length):
            member = members[i]
            self.field_of(&row, &member, &field)
            name = span_to_str(field)
            content = MISMATCH
            at = member.header - start
            if buffer is not None and range_inside(at, member_extent(&member), buffer.vec.n):
                content = member_content(buffer.vec.p + at, &member)
            sample[name] = self.content(position, row.file, member) if content is MISMATCH else content
        self.table.index.check_unchanged()
        return sample

    cdef dict fetch_fields(self, int64_t position, dict wanted):
        sample = {"__key__": self.table.key(position)}
        cdef Row row = self.table.row(position)[0]
        cdef const Member* members = self.members_of(&row)
        cdef int64_t found
        for name, choices in wanted.items():
            found = self.find_first(&row, members, choices)
            if found < 0:
                return None
            sample[name] = self.content(position, row.file, members[found])
        return sample

    cdef object fetch_field(self, key, name):
        cdef Span text
        owner = feature_name(name, &text)
        cdef int64_t position = self.table.position_of(key, self.shards), found
        if position < 0 or owner is None:
            return None
        cdef Row row = self.table.row(position)[0]
        cdef const Member* members = self.members_of(&row)
        found = self.find_field(&row, members, text)
        if found >= 0:
            return self.content(position, row.file, members[found])
        self.table.index.check_unchanged()
        return None

    cdef dict locate_members(self, int64_t position):
        self.table.require(position)
        guard_arm()
        cdef Row row = self.table.row(position)[0]
        cdef const Member* member = self.members_of(&row)
        cdef Span field
        locations = {}
        for _ in range(row.length):
            self.field_of(&row, member, &field)
            name = span_to_str(field)
            locations[name] = member.header, member.header_size, member.crc, member.stored, member.size
            member += 1
        self.table.index.check_unchanged()
        return locations

    cdef tuple fetch_many(self, Borrowed held, list wanted, bint copy, BatchReads reads):
        cdef const int64_t* positions = <const int64_t*>held.span.p
        cdef size_t count = held.span.n // 8, width = len(wanted or ()), i, column, choice, total = 0
        cdef Buffer row_buffer = Buffer(), chosen = Buffer(), owners = Buffer(), columns = Buffer()
        cdef Buffer key_buffer = Buffer(), choices = Buffer(), choice_starts = Buffer()
        cdef Row* rows = <Row*>vec_extend(&row_buffer.vec, count * sizeof(Row))
        cdef Span* texts = <Span*>vec_extend(&key_buffer.vec, count * sizeof(Span))
        cdef size_t* starts = <size_t*>vec_extend(&choice_starts.vec, (width + 1) * sizeof(size_t))
        cdef const Member* members
        cdef Span field
        cdef int64_t j
        cdef bint takes_all = wanted is None
        cdef dict names = {}
        starts[0] = 0
        for column in range(width):
            for name in <list?>wanted[column]:
                (<Span*>vec_extend(&choices.vec, sizeof(Span)))[0] = span_of_bytes(<bytes?>name)
            starts[column + 1] = choices.vec.n // sizeof(Span)
        guard_arm()
        with nogil:
            gather_rows(self.table, positions, count, rows)
            for i in range(count):
                self.table.prefetch_key(positions[i])
                prefetch_span(span_at(<const uint8_t*>self.members_of(&rows[i]), 2 * sizeof(Member)), 128)
            for i in range(count):
                if not self.table.key_at(positions[i], &texts[i]):
                    index_fault()
                prefetch_span(texts[i], 64)
                members = self.members_of(&rows[i])
                for column in range(rows[i].length if takes_all else width):
                    j = column if takes_all else -1
                    for choice in range(0 if takes_all else starts[column + 1] - starts[column]):
                        if j < 0:
                            j = self.find_field(
                                &rows[i], members, (<Span*>choices.vec.p)[starts[column] + choice]
                            )
                    if j >= 0:
                        vec_append(&chosen.vec, span_at(<const uint8_t*>&members[j], sizeof(Member)))
                        vec_append64(&owners.vec, i)
                        vec_append64(&columns.vec, column)
                        total += 1
        for i in range(total if takes_all else 0):
            self.field_of(&rows[load64(owners.vec.p + 8 * i)], <Member*>chosen.vec.p + i, &field)
            store64(columns.vec.p + 8 * i, names.setdefault(span_to_str(field), len(names)))
        keys = [span_to_str(texts[i]) for i in range(count)]
        self.table.index.check_unchanged()
        values = member_values(
            self.shards, <Member*>chosen.vec.p, total, rows, <int64_t*>owners.vec.p, positions, copy, reads
        )
        if wanted is not None and total == count * len(wanted):
            return keys, None, None, None, values
        return keys, list(names), owners.array(INT64), columns.array(INT64), values

    cdef int append_extents(self, const Row* row, uint32_t step, Vec* fields, Vec* extents) except -1 nogil:
        cdef const Member* members = self.members_of(row)
        cdef Span field
        cdef size_t i, j, size
        cdef bint wanted
        for i in range(row.length):
            self.field_of(row, &members[i], &field)
            wanted = fields == NULL
            for j in range(0 if wanted else fields.n // sizeof(Span)):
                wanted |= span_equal(field, (<Span*>fields.p)[j])
            if wanted:  # With its padding, so that it adjoins the next one.
                size = tar_padded(member_extent(&members[i]))
                append_extent(extents, row.file, step, members[i].header, size)
        return 0

    cdef object attempt(self, Method method, target, argument):
        cdef int64_t position
        if method == FEATURE:
            return self.fetch_field(target, argument)
        if method == GET:
            position = self.table.position_of(target, self.shards)
            return None if position < 0 else self.fetch(position, {})
        if method == GET_AT and argument is not None:
            return self.fetch_fields(target, argument)
        if method == GET_AT:
            return self.fetch(target, {"__key__": self.table.key(target)})
        if method == GATHER:
            return self.fetch_many(self.positions_of(target), argument[0], argument[1], argument[2])
        return self.locate_members(target)

    def sample_at(self, position, dict wanted=None, /):
        """Return {"__key__": key, field: content} for a position, or None if a wanted field is absent.

        `wanted` gives each name to return the fields to try in order, as bytes.
        """
        return self.call(GET_AT, position, wanted)

    def sample(self, key, /):
        """Return {field: content} for a key, or None."""
        return self.call(GET, key)

    def gather(self, object target not None, list wanted, bint copy, BatchReads reads=None):
        """Read the samples at an array of positions, or under a list of keys.

        `wanted` is None, or for each column the fields to try in order, as bytes. Returns (keys, fields,
        samples, columns, values). The last three have an item for each member read. Without `wanted`, the
        columns are numbered as `fields` lists them. If no wanted field is absent, the middle three are None.
        """
        return self.call(GATHER, target, (wanted, copy, reads))

    def places(self, position, /):
        """Return {field: (header offset, header size, header CRC, stored size, size)} for a position."""
        return self.call(PLACES, position)

    def read_extents(self, const Extent[::1] extents not None, BatchReads reads=None):
        """Return the extents' bytes, end to end, and how many come before the first that is cut short."""
        cdef size_t count = extents.shape[0], i, whole = 0
        cdef Buffer range_buffer = Buffer()
        cdef Range* ranges = <Range*>vec_extend(&range_buffer.vec, count * sizeof(Range))
        for i in range(count):
            if extents[i].size >> 61:
                index_fault()
            ranges[i].file, ranges[i].offset = extents[i].file, extents[i].offset
            ranges[i].size, ranges[i].crc_start = extents[i].size, 0
        guard_arm()
        cdef Buffer data = gather_ranges(self.shards, ranges, count, reads)
        while whole < count and ranges[whole].complete:
            whole += 1
        return data.array(np.uint8), whole
