# The text of a key and its hash, which are both part of the index format; and a hash set of such texts.

cdef inline uint64_t key_hash(Span key) noexcept nogil:
    cdef uint64_t state = 0x243F6A8885A308D3ULL + key.n, word = 0
    cdef size_t i
    while key.n >= 8:
        state = mul_fold(state ^ load64(key.p), 0x9E3779B97F4A7C15ULL)
        key.p += 8
        key.n -= 8
    for i in range(key.n):
        word |= <uint64_t>key.p[i] << (8 * i)
    state = mul_fold(state ^ word, 0x9E3779B97F4A7C15ULL)
    return mul_fold(state, 0xD6E8FEB86659FD93ULL)


cdef bytes float_key(float value):
    return repr(<double>value).encode()


# Separate from its caller: a nogil function with a Python variable takes the GIL on every call.
cdef int append_float_key(Vec* text, float value) except -1 with gil:
    cdef bytes formatted = float_key(value)
    return vec_append(text, span_of_bytes(formatted))


cdef int append_int_key(Vec* text, int64_t value) except -1 nogil:
    cdef uint8_t digits[20]
    cdef size_t start = 20
    cdef uint64_t rest = -(<uint64_t>value) if value < 0 else <uint64_t>value
    while True:
        start -= 1
        digits[start] = ord("0") + rest % 10
        rest //= 10
        if rest == 0:
            break
    if value < 0:
        start -= 1
        digits[start] = ord("-")
    return vec_append(text, span_at(&digits[start], 20 - start))


cdef object other_key_text(key):
    if isinstance(key, str):
        try:
            return str.encode(key, "utf-8", "surrogateescape")
        except UnicodeEncodeError:
            return None
    if isinstance(key, (bytes, bytearray, memoryview)):
        return bytes(memoryview(key))
    if hasattr(type(key), "__index__"):
        return b"%d" % operator.index(key)
    if isinstance(key, numbers.Real):
        return float_key(key)
    if hasattr(key, "as_py"):   # An Arrow scalar.
        return other_key_text(key.as_py())
    hash(key)   # As with a dict, a list is a mistake, and None is merely absent.
    return None


cdef inline object key_text(key, Span* text):
    """Point `text` at a key's bytes and return their owner, or None if no record can have this key."""
    cdef Py_ssize_t size
    if type(key) is str:
        try:
            text.p = <const uint8_t*>PyUnicode_AsUTF8AndSize(key, &size)
            text.n = size
            return key
        except UnicodeEncodeError:
            pass
    if type(key) is not bytes:
        key = other_key_text(key)
        if key is None:
            return None
    text[0] = span_of_bytes(key)
    return key


def hash_key(bytes key not None):
    """Return the index's hash of a key."""
    return key_hash(span_of_bytes(key))


def hash_keys(list keys not None):
    """Return an array with the index's hash of each key."""
    cdef Buffer hashes = Buffer()
    cdef Span text
    for key in keys:
        owner = key_text(key, &text)
        if owner is None:
            raise TypeError(f"{key!r} is not a key")
        vec_append64(&hashes.vec, key_hash(text))
    return hashes.array(np.uint64)


@cython.final
@cython.internal
cdef class Interner:
    """Numbers distinct texts in order of first appearance, and keeps each followed by a zero byte."""

    cdef Buffer text
    cdef Vec ends
    cdef uint32_t* table    # Number + 1, or 0.
    cdef uint64_t size
    cdef uint32_t count
    cdef uint32_t first     # Lookups ignore texts with lower numbers.

    def __cinit__(self, uint64_t expected):
        self.text = Buffer()
        self.size = 2 * expected + 1
        self.table = <uint32_t*>allocate_zeros(self.size, sizeof(uint32_t))
        vec_append64(&self.ends, 0)

    def __dealloc__(self):
        free(self.table)
        free(self.ends.p)

    cdef inline uint64_t start(self, uint32_t number) noexcept nogil:
        return load64(self.ends.p + 8 * <size_t>number)

    cdef inline Span get(self, uint32_t number) noexcept nogil:
        return span_at(self.text.vec.p + self.start(number), self.start(number + 1) - self.start(number) - 1)

    cdef int grow(self) except -1 nogil:
        cdef uint64_t at, size = 4 * self.size + 1
        cdef uint32_t number
        cdef uint32_t* table = <uint32_t*>allocate_zeros(size, sizeof(uint32_t))
        for number in range(self.first, self.count):
            at = mul_high(key_hash(self.get(number)), size)
            while table[at]:
                at = at + 1 if at + 1 < size else 0
            table[at] = number + 1
        free(self.table)
        self.table, self.size = table, size
        return 0

    cdef int64_t intern(self, Span text) except -1 nogil:
        """Return a text's number, adding the text if it is new."""
        if self.count > self.first and span_equal(self.get(self.count - 1), text):
            return self.count - 1
        if 2 * <uint64_t>self.count + 1 >= self.size:
            self.grow()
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
