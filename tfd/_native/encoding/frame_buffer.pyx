# The records that a writer has been given and has not yet written.

cdef enum:
    KEPT_CAPACITY = 1 << 20


@cython.final
cdef class FrameBuffer:
    """Collects framed records for a writer."""

    cdef Vec vec
    cdef size_t crc_end     # Frames from here on have their lengths, but no CRCs yet.
    cdef size_t last_capacity
    cdef DictDraft spare    # None while it is in use, since `convert` lets other threads run.
    cdef readonly bint closed

    def __dealloc__(self):
        free(self.vec.p)

    cdef inline uint8_t* reserve(self, size_t size) except NULL:
        if self.closed:
            raise ValueError("the writer is closed")
        if self.vec.p == NULL:
            vec_grow(&self.vec, max(size, self.last_capacity))
        return vec_extend(&self.vec, size)

    cdef inline uint8_t* new_frame(self, size_t length) except NULL:
        """Append a frame without its CRCs, and return where its payload goes."""
        cdef uint8_t* frame = self.reserve(length + FRAME_OVERHEAD)
        store64(frame, length)
        return frame + FRAME_HEADER

    cdef inline void add_crcs(self) noexcept:
        if self.crc_end < self.vec.n:
            add_frame_crcs(self.vec.p + self.crc_end, self.vec.p + self.vec.n)
            self.crc_end = self.vec.n

    cdef Py_ssize_t append(self, Span payload) except -1:
        with cython.critical_section(self):
            copy_short(self.new_frame(payload.n), payload)
            return self.vec.n

    def add(self, record, /):
        """Append one record, and return the number of bytes now held."""
        if type(record) is bytes:
            return self.append(span_of_bytes(record))
        cdef Borrowed held = borrow(record)
        return self.append(held.span)

    def add_example(self, dict features not None, convert, /):
        """Encode a record as `encode_record` does, and append it as `add` does."""
        cdef DictDraft record
        cdef size_t held
        with cython.critical_section(self):
            record, self.spare = self.spare, None
        if record is None:
            record = DictDraft.__new__(DictDraft)
        record.fill(features, None, convert)
        with cython.critical_section(self):
            draft_emit(&record.draft, self.new_frame(draft_size(&record.draft)))
            held = self.vec.n
        record.clear()
        if record.draft.scratch.capacity <= KEPT_CAPACITY:
            with cython.critical_section(self):
                self.spare = record
        return held

    def extend(self, frames, /):
        """Append records that are framed already, and return the number of bytes now held."""
        cdef Borrowed held = borrow(frames)
        with cython.critical_section(self):
            self.add_crcs()
            copy_short(self.reserve(held.span.n), held.span)
            self.crc_end = self.vec.n
            return self.vec.n

    def take(self):
        """Return the framed records, and empty the buffer."""
        cdef Buffer taken
        with cython.critical_section(self):
            self.add_crcs()
            self.last_capacity = min(self.vec.capacity, <size_t>KEPT_CAPACITY)
            taken = take_buffer(&self.vec)
            self.crc_end = 0
        return memoryview(taken)

    def close(self):
        """Refuse further records. What is held can still be taken."""
        with cython.critical_section(self):
            self.closed = True
