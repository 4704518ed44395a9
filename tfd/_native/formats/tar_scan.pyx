# Lists the entries of a tar stream, a buffer at a time.

# A row of a listing, where `text` is the member's name, or of the index, where it is the field's.
ctypedef struct Member:
    uint64_t header
    uint64_t size
    uint64_t stored
    uint32_t header_size
    uint32_t crc
    uint32_t text
    uint16_t text_size
    uint8_t kind
    uint8_t starts_archive

MEMBER = np.dtype([
    ("header", "<u8"), ("size", "<u8"), ("stored", "<u8"), ("header_size", "<u4"), ("crc", "<u4"),
    ("text", "<u4"), ("text_size", "<u2"), ("kind", "u1"), ("starts_archive", "u1"),
])


cdef inline int keep_global(Vec* kept, Span* value) except -1 nogil:
    """Copy a global pax value out of the buffer, which will be gone by the next call."""
    if value.p != NULL and value.p != kept.p:
        kept.n = 0
        vec_extend(kept, 0)
        vec_append(kept, value[0])
        value[0] = span_of_vec(kept)
    return 0


@cython.final
cdef class TarScanner:
    """Carries the state of one stream from buffer to buffer. For one thread at a time."""

    cdef Vec global_name, global_link
    cdef Entry entry
    cdef public uint64_t zeros  # Zero blocks since the last entry. Two or more end an archive.

    def __dealloc__(self):
        free(self.global_name.p)
        free(self.global_link.p)

    def scan(self, data, uint64_t offset):
        """List the entries whose headers lie in `data`, which starts at `offset` of the stream.

        Returns (members, text, stop, state, need). `text` holds each name and link target, each ended by a
        zero byte. The next entry starts at `stop`, which may lie beyond `data`; `state` says why it was not
        listed, and if that is "cut", `need` says how many bytes from `stop` would help.
        """
        cdef Borrowed held = borrow(data)
        cdef Buffer members = Buffer(), text = Buffer()
        cdef Entry* entry = &self.entry
        cdef Span rest
        cdef uint64_t at = 0
        cdef int state
        with nogil:
            while True:
                rest = span_after(held.span, min(<size_t>at, held.span.n))
                state = tar_entry(rest, entry, NULL)
                keep_global(&self.global_name, &entry.global_name)
                keep_global(&self.global_link, &entry.global_link)
                if state == TAR_ZEROS:
                    self.zeros += 1
                    entry.global_name = entry.global_link = span_at(NULL, 0)
                    at += entry.header_size
                    continue
                if state == TAR_ENTRY and self.zeros == 1:
                    state = TAR_LONE_ZEROS
                if state != TAR_ENTRY or text.vec.n >> 30:
                    break
                self.add(&members.vec, &text.vec, rest.p, offset + at)
                at += entry.header_size + tar_padded(entry.stored)
        names = span_to_bytes(span_of_vec(&text.vec))
        return members.array(MEMBER), names, at, TAR_STATES[state], entry.header_size

    cdef int add(self, Vec* members, Vec* text, const uint8_t* header, uint64_t offset) except -1 nogil:
        cdef Entry* entry = &self.entry
        cdef Member* member = <Member*>vec_extend(members, sizeof(Member))
        member.header = offset
        member.header_size = <uint32_t>entry.header_size
        member.crc = tfd_crc32c(0, header, entry.header_size)
        member.size = entry.size
        member.stored = entry.stored
        member.kind = entry.kind
        member.starts_archive = self.zeros > 0
        member.text = <uint32_t>text.n
        self.zeros = 0
        if entry.prefix.n:
            vec_append(text, entry.prefix)
            vec_extend(text, 1)[0] = b"/"
        vec_append(text, entry.name)
        member.text_size = <uint16_t>(text.n - member.text)
        vec_extend(text, 1)[0] = 0
        if entry.kind == ENTRY_HARDLINK or entry.kind == ENTRY_SYMLINK:
            vec_append(text, entry.link)
        vec_extend(text, 1)[0] = 0
        return 0
