# A batch of records: where their bytes are, and how values inside them become Python objects.

cdef enum:
    NOGIL_COPY = 2048   # Bytes objects whose mean size is above this are filled without the GIL.
    VALUES_AHEAD = 16


@cython.final
cdef class Batch:
    """Records given as a list of bytes-like objects, or with `pieces` as a list of (buffer, spans)."""

    cdef Vec spans
    cdef list held
    cdef object owner
    cdef readonly size_t count
    cdef readonly size_t size

    def __cinit__(self, list records not None, bint pieces=False):
        cdef const int64_t[:, ::1] rows
        cdef Borrowed held
        cdef Span* out
        cdef Py_ssize_t i
        self.held = []
        for item in records:
            held = borrow(item[0] if pieces else item)
            self.held.append(held)
            if not pieces:
                (<Span*>vec_extend(&self.spans, sizeof(Span)))[0] = held.span
                self.size += held.span.n
                continue
            rows = item[1]
            if rows.shape[1] != 2:
                raise ValueError("spans are rows of start and size")
            out = <Span*>vec_extend(&self.spans, rows.shape[0] * sizeof(Span))
            for i in range(rows.shape[0]):
                span_within(held.span, rows[i, 0], rows[i, 1], &out[i])
                self.size += out[i].n
        self.count = self.spans.n // sizeof(Span)

    def __dealloc__(self):
        free(self.spans.p)

    def payloads(self, bint copy):
        """Return an object array of the records, as bytes or as read-only views."""
        return spans_to_objects(<Span*>self.spans.p, self.count, None if copy else self.held)

    cdef inline Span record(self, size_t i) noexcept nogil:
        return (<Span*>self.spans.p)[i]


cdef Batch batch_of_spans(Buffer spans, owner):
    """Move a buffer's spans into a Batch, which keeps their `owner` alive."""
    cdef Batch batch = Batch([])
    batch.spans, batch.count, batch.owner = spans.vec, spans.vec.n // sizeof(Span), owner
    memset(&spans.vec, 0, sizeof(Vec))
    return batch


cdef inline bytes copy_out(Span data):
    if data.n < NOGIL_BYTES:
        return span_to_bytes(data)
    cdef bytes copy = PyBytes_FromStringAndSize(NULL, data.n)
    cdef char* out = PyBytes_AS_STRING(copy)
    with nogil:
        memcpy(out, data.p, data.n)
    return copy


cdef object spans_to_objects(const Span* spans, size_t count, list owners):
    """Return an object array of bytes, or of read-only views if given the spans' Borrowed `owners`."""
    array = empty_array(count, OBJECT)
    cdef Py_buffer view
    cdef size_t i, total = 0
    PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
    cdef PyObject** items = <PyObject**>view.buf
    PyBuffer_Release(&view)
    if owners is not None:
        fill_with_views(items, spans, count, owners)
        return array
    for i in range(count):
        total += spans[i].n
    if total <= count * NOGIL_COPY:
        for i in range(count):
            if i + VALUES_AHEAD < count:
                prefetch(<uintptr_t>spans[i + VALUES_AHEAD].p)
                prefetch(<uintptr_t>spans[i + VALUES_AHEAD].p + spans[i + VALUES_AHEAD].n - 1)
            if spans[i].n < 2:  # Python shares these.
                value = span_to_bytes(spans[i])
            else:
                value = PyBytes_FromStringAndSize(NULL, spans[i].n)
                copy_short(<uint8_t*>PyBytes_AS_STRING(value), spans[i])
            set_item(&items[i], value)
        return array
    cdef Buffer targets = Buffer()
    cdef char** target = <char**>vec_extend(&targets.vec, count * sizeof(char*))
    for i in range(count):
        value = PyBytes_FromStringAndSize(NULL, spans[i].n)
        target[i] = PyBytes_AS_STRING(value)
        set_item(&items[i], value)
    with nogil:
        for i in range(count):
            if spans[i].n:
                memcpy(target[i], spans[i].p, spans[i].n)
    return array


cdef inline void set_item(PyObject** item, value) noexcept:
    Py_INCREF(value)
    Py_XDECREF(item[0])
    item[0] = <PyObject*>value


cdef int fill_with_views(PyObject** items, const Span* spans, size_t count, list owners) except -1:
    cdef Py_ssize_t at = 0, viewed = -1, candidate
    cdef Borrowed owner
    cdef size_t i, start
    whole = None
    for i in range(count):
        for candidate in range(at, len(owners) if spans[i].n else 0):
            owner = owners[candidate]
            start = <uintptr_t>spans[i].p - <uintptr_t>owner.span.p
            if range_inside(start, spans[i].n, owner.span.n):
                at = candidate
                if viewed != at:
                    viewed, whole = at, memoryview(<object>owner.view.obj).cast("B").toreadonly()
                set_item(&items[i], whole[start : start + spans[i].n])
                break
        else:
            set_item(&items[i], memoryview(span_to_bytes(spans[i])))   # Empty, or a default.
    return 0


cdef tuple spans_to_binary(const Span* spans, size_t count):
    """Return (offsets, data): the values concatenated, as in an Arrow binary array."""
    cdef Buffer offsets = Buffer(), data = Buffer()
    cdef size_t i, total = 0
    with nogil:
        vec_append64(&offsets.vec, 0)
        for i in range(count):
            total += spans[i].n
            vec_append64(&offsets.vec, total)
        vec_grow(&data.vec, total)
        for i in range(count):
            vec_append(&data.vec, spans[i])
    return offsets.array(np.int64), data.array(np.uint8)


def keep_batch_memory():
    """Stop glibc from handing a batch's memory back to the system, only to fault it in again for the next.

    It keeps up to twice the largest mapped block that has been freed, so freeing one untouched block does
    what any large NumPy array would.
    """
    cdef Buffer buffer = Buffer()
    vec_grow(&buffer.vec, 31 << 20)
