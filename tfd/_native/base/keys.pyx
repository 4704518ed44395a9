# The text of a key, and its hash. Both are part of the index format.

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


# Apart from its caller: a nogil function with a Python variable takes the GIL on every call.
cdef int append_float_key(Vec* text, float value) except -1 with gil:
    cdef bytes spelled = float_key(value)
    return vec_append(text, span_of_bytes(spelled))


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
    """The index's hash of a key."""
    return key_hash(span_of_bytes(key))
