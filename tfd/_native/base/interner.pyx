# A set of texts.

@cython.final
@cython.internal
cdef class Interner:
    """Numbers distinct texts in order of first appearance, and keeps each followed by a zero byte."""

    cdef Block text
    cdef Vec ends
    cdef uint32_t* table    # Number + 1, or 0.
    cdef uint64_t size
    cdef uint32_t count
    cdef uint32_t first     # Texts with lower numbers are forgotten.

    def __cinit__(self, uint64_t most):
        self.text = Block()
        self.size = 2 * most + 1
        self.table = <uint32_t*>calloc(self.size, sizeof(uint32_t))
        if self.table == NULL:
            raise MemoryError()
        vec_append64(&self.ends, 0)

    def __dealloc__(self):
        free(self.table)
        free(self.ends.p)

    cdef inline uint64_t start(self, uint32_t number) noexcept nogil:
        return load64(self.ends.p + 8 * <size_t>number)

    cdef inline Span get(self, uint32_t number) noexcept nogil:
        return span_at(self.text.vec.p + self.start(number), self.start(number + 1) - self.start(number) - 1)

    cdef int make_room(self) except -1 nogil:
        """See that there is room for one more text than `most` allowed."""
        cdef uint64_t at, size = 4 * self.size + 1
        cdef uint32_t number
        if 2 * <uint64_t>self.count + 1 < self.size:
            return 0
        cdef uint32_t* table = <uint32_t*>calloc(size, sizeof(uint32_t))
        if table == NULL:
            with gil:
                raise MemoryError()
        for number in range(self.first, self.count):
            at = mul_high(key_hash(self.get(number)), size)
            while table[at]:
                at = at + 1 if at + 1 < size else 0
            table[at] = number + 1
        free(self.table)
        self.table, self.size = table, size
        return 0

    cdef int64_t number(self, Span text) except -1 nogil:
        if self.count > self.first and span_equal(self.get(self.count - 1), text):
            return self.count - 1
        cdef uint64_t at = mul_high(key_hash(text), self.size)
        while self.table[at] > self.first:
            if span_equal(self.get(self.table[at] - 1), text):
                return self.table[at] - 1
            at = at + 1 if at + 1 < self.size else 0
        vec_append(&self.text.vec, text)
        vec_extend(&self.text.vec, 1)[0] = 0
        vec_append64(&self.ends, self.text.vec.n)
        self.count += 1
        self.table[at] = self.count
        return self.count - 1
