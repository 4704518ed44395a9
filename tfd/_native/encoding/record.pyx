# Encodes one record from Python values. The common types are read here; all others, and all that are
# wrong, go to a Python function that converts or rejects them.

# Dates and durations are missing on purpose: they export their raw bytes.
cdef frozenset NUMBER_BUFFERS = frozenset([np.ndarray, *[np.dtype(code).type for code in "?bhilqBHIfd"]])

ctypedef fused StoredInteger:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t


cdef inline int append_varints(Vec* vec, const StoredInteger* values, size_t count) except -1 nogil:
    cdef uint8_t* out = vec_extend(vec, 10 * count)
    cdef size_t i
    for i in range(count):
        out = emit_varint(out, <uint64_t><int64_t>values[i])
    vec.n = out - vec.p
    return 0


cdef inline bint emit_float(uint8_t* out, double value) noexcept nogil:
    """Round a number to float32 and write it. True if it overflows."""
    cdef float number = <float>value
    memcpy(out, &number, 4)
    return fabsf(number) == <float>INFINITY and number != value


cdef inline bint emit_floats(uint8_t* out, const double* values, size_t count) noexcept nogil:
    """Do `emit_float` for an array. The first loop has no branch, so that the compiler vectorizes it."""
    cdef int infinite = 0
    cdef float number
    cdef size_t i
    for i in range(count):
        number = <float>values[i]
        memcpy(out + 4 * i, &number, 4)
        infinite |= fabsf(number) == <float>INFINITY
    for i in range(count if infinite else 0):
        if emit_float(out + 4 * i, values[i]):
            return True
    return False


cdef int append_numbers(Vec* vec, Py_buffer* view) except -1:
    """Append a buffer's numbers and return their kind, or KIND_NONE if they need converting first."""
    cdef size_t i, count, width = view.itemsize
    cdef char code = view.format[0]
    if not (code and width) or view.format[1] or <uintptr_t>view.buf % width:
        return KIND_NONE
    if not PyBuffer_IsContiguous(view, b"C"):
        return KIND_NONE
    count = view.len // width
    if code == b"f":
        vec_append(vec, span_at(<uint8_t*>view.buf, view.len))
        return KIND_FLOAT
    if code == b"d":
        return KIND_NONE if emit_floats(vec_extend(vec, 4 * count), <double*>view.buf, count) else KIND_FLOAT
    if code in b"lq" and width == 8:
        append_varints(vec, <int64_t*>view.buf, count)
    elif code == b"i":
        append_varints(vec, <int32_t*>view.buf, count)
    elif code == b"h":
        append_varints(vec, <int16_t*>view.buf, count)
    elif code == b"b":
        append_varints(vec, <int8_t*>view.buf, count)
    elif code == b"I":
        append_varints(vec, <uint32_t*>view.buf, count)
    elif code == b"H":
        append_varints(vec, <uint16_t*>view.buf, count)
    elif code == b"B":
        append_varints(vec, <uint8_t*>view.buf, count)
    elif code == b"?":
        for i in range(count):
            append_varint(vec, (<uint8_t*>view.buf)[i] != 0)
    else:
        return KIND_NONE
    return KIND_INT64


cdef inline bint text_span(value, Span* span) noexcept:
    """Borrow the content of bytes, or of a str as UTF-8. False for anything else."""
    cdef Py_ssize_t size = 0
    if isinstance(value, bytes):
        span[0] = span_of_bytes(<bytes>value)
        return True
    if not isinstance(value, str):
        return False
    try:
        span.p = <const uint8_t*>PyUnicode_AsUTF8AndSize(value, &size)
    except (UnicodeError, MemoryError):
        return False
    span.n = size
    return True


cdef inline int append_scalar(Vec* vec, value) except -1:
    """Append a Python number or string and return its kind, or KIND_NONE if it needs converting first."""
    cdef int overflow = 0
    cdef Span text
    if type(value) is float:
        return KIND_NONE if emit_float(vec_extend(vec, 4), PyFloat_AS_DOUBLE(value)) else KIND_FLOAT
    if isinstance(value, int):
        append_varint(vec, PyLong_AsLongLongAndOverflow(value, &overflow))
        return KIND_NONE if overflow else KIND_INT64
    if text_span(value, &text):
        append_delimited(vec, text)
        return KIND_BYTES
    return KIND_NONE


cdef inline bint append_floats(Vec* vec, items) except -1:
    """Append a list or tuple of floats that all fit. Nothing here waits, so its lock is never suspended."""
    cdef PyObject** item
    cdef size_t i, count
    cdef uint8_t* out
    with cython.critical_section(items):
        item, count = PySequence_Fast_ITEMS(items), len(items)
        if count and type(<object>item[0]) is not float:
            return False
        out = vec_extend(vec, 4 * count)
        for i in range(count):
            if type(<object>item[i]) is not float or emit_float(
                out + 4 * i, PyFloat_AS_DOUBLE(<object>item[i])
            ):
                vec.n -= 4 * count
                return False
    return True


cdef inline int append_scalars(Vec* vec, items) except -1:
    """Append a list or tuple of one kind, as `append_scalar` does."""
    cdef int kind = KIND_NONE, found
    if append_floats(vec, items):
        return KIND_FLOAT
    for item in items:
        found = append_scalar(vec, item)
        if found == KIND_NONE or (kind != KIND_NONE and found != kind):
            return KIND_NONE
        kind = found
    return kind


@cython.final
@cython.internal
@cython.no_gc
cdef class DictDraft:
    """One record's draft, and the objects that it borrows from."""

    cdef Draft draft
    cdef Vec held
    cdef object convert

    def __dealloc__(self):
        self.clear()
        draft_free(&self.draft)
        free(self.held.p)

    cdef inline int hold(self, value) except -1:
        (<PyObject**>vec_extend(&self.held, sizeof(PyObject*)))[0] = <PyObject*>value
        Py_INCREF(value)
        return 0

    cdef inline void clear(self) noexcept:
        """Release the borrowed objects, and reset the draft for another record."""
        while self.held.n:
            self.held.n -= sizeof(PyObject*)
            Py_XDECREF((<PyObject**>(self.held.p + self.held.n))[0])
        draft_clear(&self.draft)
        self.draft.is_sequence = False

    cdef bint read(self, value, DraftValue* out) except -1:
        """Draft a value of a common type. False, with nothing changed, for any other."""
        cdef Vec* scratch = &self.draft.scratch
        cdef size_t at = scratch.n
        cdef int kind = KIND_NONE
        cdef Span text
        cdef Py_buffer view
        cdef Borrowed borrowed
        if text_span(value, &text):
            self.hold(value)
            out[0] = value_borrowed(KIND_BYTES, text)
            return True
        if type(value) is list or type(value) is tuple:
            if len(value) == 0:
                out[0] = value_since(&self.draft, KIND_NONE, at)
                return True
            kind = append_scalars(scratch, value)
        elif type(value) is float or isinstance(value, int):
            kind = append_scalar(scratch, value)
        elif type(value) in NUMBER_BUFFERS:
            try:
                PyObject_GetBuffer(value, &view, PyBUF_RECORDS_RO)
            except ValueError:
                return False
            try:
                kind = append_numbers(scratch, &view)
            finally:
                PyBuffer_Release(&view)
        elif type(value) is bytearray or (
            type(value) is memoryview and value.format == "B" and value.c_contiguous
        ):
            borrowed = borrow(value)
            self.hold(borrowed)
            out[0] = value_borrowed(KIND_BYTES, borrowed.span)
            return True
        if kind == KIND_NONE:
            scratch.n = at
            return False
        out[0] = value_since(&self.draft, <Kind>kind, at)
        return True

    cdef int read_converted(self, value, DraftValue* out) except -1:
        if value is not None and not self.read(value, out):
            raise TypeError("a converted value is an int64 or float32 array, a list of bytes, or None")
        if value is None:
            out[0] = value_since(&self.draft, KIND_NONE, self.draft.scratch.n)
        elif out.kind == KIND_NONE:
            out.kind = KIND_BYTES
        return 0

    cdef int read_name(self, name, Span* out) except -1:
        if not (isinstance(name, str) and text_span(name, out)):
            self.convert(name, None)
            raise TypeError("a feature's name is a str")
        self.hold(name)
        return 0

    cdef int add_feature(self, name, value) except -1:
        cdef Span text
        cdef DraftValue drafted
        self.read_name(name, &text)
        if not self.read(value, &drafted):
            value = self.convert(name, value)
            if type(value) is tuple:
                return self.add_steps(name, value, True)
            self.read_converted(value, &drafted)
        return draft_add(&self.draft, text, drafted, False)

    cdef bint read_array_steps(self, array) except -1:
        """Draft each row of an array of numbers as a step. False if it needs converting first."""
        cdef Py_buffer view, step
        cdef size_t i, at
        cdef int kind
        try:
            PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
        except ValueError:
            return False
        try:
            if not (view.ndim and view.len and PyBuffer_IsContiguous(&view, b"C")):
                return False
            step = view
            step.len, step.strides = view.len // view.shape[0], NULL
            for i in range(<size_t>view.shape[0]):
                step.buf, at = <uint8_t*>view.buf + i * step.len, self.draft.scratch.n
                kind = append_numbers(&self.draft.scratch, &step)
                if kind == KIND_NONE:
                    return False
                draft_step(&self.draft, value_since(&self.draft, <Kind>kind, at))
        finally:
            PyBuffer_Release(&view)
        return True

    cdef bint read_steps(self, steps) except -1:
        """Draft steps of common types and one kind, which empty lists take too. False for any others."""
        cdef DraftValue drafted
        cdef Kind kind = KIND_NONE
        cdef size_t at = self.draft.scratch.n
        if type(steps) is not list and type(steps) is not tuple:
            return type(steps) is ndarray and self.read_array_steps(steps)
        for value in steps:
            if not self.read(value, &drafted):
                return False
            kind, self.draft.scratch.n = drafted.kind, at
            if kind != KIND_NONE:
                break
        for value in steps:
            if not self.read(value, &drafted) or (drafted.kind != kind and drafted.kind != KIND_NONE):
                return False
            drafted.kind = kind
            draft_step(&self.draft, drafted)
        return True

    cdef int add_steps(self, name, steps, bint is_converted) except -1:
        cdef Span text
        cdef DraftValue drafted
        cdef size_t at = self.draft.scratch.n
        self.read_name(name, &text)
        self.draft.is_sequence = True
        if is_converted or not self.read_steps(steps):
            self.draft.scratch.n = at
            for value in steps if is_converted else self.convert(name, steps, True):
                self.read_converted(value, &drafted)
                draft_step(&self.draft, drafted)
        return draft_add(&self.draft, text, steps_since(&self.draft, at), True)

    cdef int fill(self, dict features, dict feature_lists, convert) except -1:
        self.convert = convert
        if self.draft.scratch.p == NULL:
            vec_grow(&self.draft.entries, 8 * sizeof(DraftEntry))
            vec_grow(&self.draft.scratch, 512)
        for name, value in features.items():
            self.add_feature(name, value)
        if feature_lists is not None:
            self.draft.is_sequence = True
            for name, steps in feature_lists.items():
                self.add_steps(name, steps, False)
        return 0


def encode_record(dict features not None, dict feature_lists, convert, /):
    """Serialize an Example or SequenceExample, with the features in the order given.

    `convert(name, value)` is called for each value of an uncommon type, and must raise for a bad name.
    It returns an int64 or float32 array, a list of bytes, or None for no values of no kind; or a tuple of
    those, to make a feature list. `convert(name, steps, True)` returns that for one of `feature_lists`.
    """
    cdef DictDraft record = DictDraft.__new__(DictDraft)
    record.fill(features, feature_lists, convert)
    payload = PyBytes_FromStringAndSize(NULL, draft_size(&record.draft))
    draft_emit(&record.draft, <uint8_t*>PyBytes_AS_STRING(payload))
    return payload
