# Machine primitives, spans of borrowed bytes, and growable buffers that NumPy can take without a copy.

cdef extern from "base/platform.h" nogil:
    uint32_t load32(const uint8_t* p)
    uint64_t load64(const uint8_t* p)
    void store32(uint8_t* p, uint32_t value)
    void store64(uint8_t* p, uint64_t value)
    uint64_t mul_high(uint64_t a, uint64_t b)
    uint64_t mul_fold(uint64_t a, uint64_t b)
    uint64_t scale_rounded(uint64_t x, uint64_t times, uint64_t over)
    void prefetch(uintptr_t address)
    void touch(const uint8_t* p)
    int load_acquire(int* p)
    void store_release(int* p, int value)
    bint bit_test(const uint8_t* bits, uint64_t i)
    void bit_set(uint8_t* bits, uint64_t i)
    int leading_zeros "__builtin_clzll"(uint64_t word)
    int trailing_zeros "__builtin_ctzll"(uint64_t word)
    uint64_t now_ns()
    void file_will_need(int fd, uint64_t offset, uint64_t size)

ctypedef struct Span:
    const uint8_t* p
    size_t n

ctypedef struct Vec:
    uint8_t* p
    size_t n
    size_t capacity


cdef object INT64 = np.dtype(np.int64), FLOAT32 = np.dtype(np.float32), OBJECT = np.dtype(object)
cdef object ndarray = np.ndarray, empty_array = np.empty


cdef inline Span span_at(const uint8_t* p, size_t n) noexcept nogil:
    cdef Span span
    span.p = p
    span.n = n
    return span


cdef inline Span span_after(Span span, size_t n) noexcept nogil:
    return span_at(span.p + n, span.n - n)


cdef inline bint span_take(Span* cursor, uint64_t n, Span* taken) noexcept nogil:
    """Split `n` bytes off the front of `cursor`. False if it is shorter."""
    if n > cursor.n:
        return False
    taken.p = cursor.p
    taken.n = n
    cursor.p += n
    cursor.n -= n
    return True


cdef inline Span span_of_vec(Vec* vec) noexcept nogil:
    return span_at(vec.p, vec.n)


cdef inline Span span_of_bytes(bytes data) noexcept:
    return span_at(<const uint8_t*>PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))


cdef inline bint span_equal(Span a, Span b) noexcept nogil:
    return a.n == b.n and (a.n == 0 or memcmp(a.p, b.p, a.n) == 0)


cdef inline void prefetch_span(Span span, size_t most) noexcept nogil:
    """Prefetch up to `most` bytes from its start. The address need not be valid."""
    cdef uintptr_t address = <uintptr_t>span.p & ~(<uintptr_t>63), end = <uintptr_t>span.p + min(span.n, most)
    while address < end:
        prefetch(address)
        address += 64


cdef inline bytes span_to_bytes(Span span):
    return PyBytes_FromStringAndSize(<const char*>span.p, span.n)


cdef inline str span_to_str(Span span):
    return PyUnicode_DecodeUTF8(<const char*>span.p, span.n, "surrogateescape")


cdef inline void copy_short(uint8_t* out, Span data) noexcept nogil:
    """Copy as memcpy does, but without a call for up to 64 bytes."""
    cdef size_t n = data.n
    if n > 64:
        memcpy(out, data.p, n)
    elif n > 32:
        memcpy(out, data.p, 32)
        memcpy(out + n - 32, data.p + n - 32, 32)
    elif n >= 16:
        memcpy(out, data.p, 16)
        memcpy(out + n - 16, data.p + n - 16, 16)
    elif n >= 8:
        memcpy(out, data.p, 8)
        memcpy(out + n - 8, data.p + n - 8, 8)
    elif n >= 4:
        memcpy(out, data.p, 4)
        memcpy(out + n - 4, data.p + n - 4, 4)
    elif n:
        out[0], out[n // 2], out[n - 1] = data.p[0], data.p[n // 2], data.p[n - 1]


cdef inline bint range_inside(uint64_t offset, uint64_t size, uint64_t total) noexcept nogil:
    return offset <= total and size <= total - offset


cdef void* allocate_zeros(size_t count, size_t size) except NULL nogil:
    cdef void* memory = calloc(max(count, <size_t>1), size)
    if memory == NULL:
        with gil:
            raise MemoryError()
    return memory


cdef int vec_grow(Vec* vec, size_t extra) except -1 nogil:
    cdef size_t capacity = max(vec.n + extra, 2 * vec.capacity, <size_t>64)
    cdef void* grown = NULL if extra >> 62 else realloc(vec.p, capacity)
    if grown == NULL:
        with gil:
            raise MemoryError()
    vec.p = <uint8_t*>grown
    vec.capacity = capacity
    return 0


cdef inline uint8_t* vec_extend(Vec* vec, size_t n) except NULL nogil:
    """Append `n` bytes for the caller to fill. The pointer is valid until the next append."""
    if vec.p == NULL or n > vec.capacity - vec.n:
        vec_grow(vec, n)
    vec.n += n
    return vec.p + vec.n - n


cdef inline int vec_append(Vec* vec, Span data) except -1 nogil:
    if data.n:
        memcpy(vec_extend(vec, data.n), data.p, data.n)
    return 0


cdef inline int vec_append64(Vec* vec, uint64_t value) except -1 nogil:
    store64(vec_extend(vec, 8), value)
    return 0


@cython.final
@cython.internal
@cython.freelist(16)
cdef class Buffer:
    """Owns a Vec. It must not grow once `array` has been called."""

    cdef Vec vec

    def __dealloc__(self):
        free(self.vec.p)

    def __getbuffer__(self, Py_buffer* view, int flags):
        vec_extend(&self.vec, 0)    # Even an empty buffer needs an address.
        PyBuffer_FillInfo(view, self, self.vec.p, self.vec.n, False, flags)

    cdef array(self, dtype):
        return np.frombuffer(self, dtype)


cdef inline Buffer take_buffer(Vec* vec):
    """Move a Vec's memory into a new Buffer, and leave the Vec empty."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.vec = vec[0]
    memset(vec, 0, sizeof(Vec))
    return buffer


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Borrowed:
    """Keeps a contiguous buffer alive, and unresizable, while `span` is in use."""

    cdef Py_buffer view
    cdef Span span

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Borrowed borrow(data, int flags=PyBUF_SIMPLE):
    cdef Borrowed held = Borrowed.__new__(Borrowed)
    PyObject_GetBuffer(data, &held.view, flags)
    held.span = span_at(<const uint8_t*>held.view.buf, held.view.len)
    return held


cdef inline int span_within(Span whole, int64_t start, int64_t size, Span* part) except -1 nogil:
    if not range_inside(start, size, whole.n):
        with gil:
            raise ValueError("a span lies outside its buffer")
    part[0] = span_at(whole.p + start, size)
    return 0
