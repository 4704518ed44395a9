# Encodes the rows of columns as framed records, without the GIL.

cdef enum:
    OBJECTS_AHEAD = 16

ctypedef struct SourceColumn:
    Span name
    Kind kind
    const uint8_t* values       # int64, float32 or Span items.
    const int64_t* rows         # Where each row starts in the values or, in a feature list, in the steps.
    const int64_t* steps        # Where each step starts in the values. NULL in a plain feature.
    const uint8_t* missing      # A Missing or 0 for each row. NULL if all are 0.

# A column's entry in the current row. Its head, all but the data, is reused until the data's size changes.
ctypedef struct RowEntry:
    DraftValue value
    Vec head
    size_t head_key


cdef inline int draft_slice(
    Draft* draft, SourceColumn* column, const int64_t* bounds, DraftValue* out
) except -1 nogil:
    cdef size_t at = draft.scratch.n, start = bounds[0], count = bounds[1] - bounds[0], i
    if column.kind == KIND_FLOAT:
        out[0] = value_borrowed(KIND_FLOAT, span_at(column.values + 4 * start, 4 * count))
        if count:
            return 0
    elif column.kind == KIND_INT64:
        append_varints(&draft.scratch, <int64_t*>column.values + start, count)
    elif column.kind == KIND_BYTES:
        if count == 1:
            out[0] = value_borrowed(KIND_BYTES, (<Span*>column.values)[start])
            return 0
        for i in range(start, start + count):
            append_delimited(&draft.scratch, (<Span*>column.values)[i])
    out[0] = value_since(draft, column.kind, at)
    return 0


cdef inline uint8_t missing_at(SourceColumn* column, size_t row) noexcept nogil:
    return 0 if column.missing == NULL else column.missing[row]


cdef int draft_row(Draft* draft, Vec* columns, size_t row) except -1 nogil:
    cdef SourceColumn* column
    cdef DraftValue value
    cdef size_t i, at
    cdef int64_t step
    draft_clear(draft)
    for i in range(columns.n // sizeof(SourceColumn)):
        column = <SourceColumn*>columns.p + i
        if missing_at(column, row) == MISSING_FEATURE:
            continue
        if missing_at(column, row) == MISSING_KIND:
            value = value_since(draft, KIND_NONE, draft.scratch.n)
        elif column.steps == NULL:
            draft_slice(draft, column, column.rows + row, &value)
        else:
            at = draft.scratch.n
            for step in range(column.rows[row], column.rows[row + 1]):
                draft_slice(draft, column, column.steps + step, &value)
                draft_step(draft, value)
            value = steps_since(draft, at)
        draft_add(draft, column.name, value, column.steps != NULL)
    return 0


cdef int encode_head(RowEntry* entry, Span name) except -1 nogil:
    cdef size_t size = delimited_size(name.n) + delimited_size(value_size(&entry.value))
    entry.head.n = 0
    cdef uint8_t* out = vec_extend(&entry.head, delimited_size(size) - entry.value.n)
    out = emit_span(emit_head(emit_head(out, TAG_1, size), TAG_1, name.n), name)
    emit_value_head(out, TAG_2, &entry.value)
    return 0


cdef inline int64_t plan_example(Draft* draft, Vec* columns, RowEntry* entries, size_t row) except -1 nogil:
    """Fill in a row's entries, and return the size of its Features message. An absent one has no head."""
    cdef SourceColumn* column
    cdef RowEntry* entry
    cdef size_t i, size = 0, key
    draft.scratch.n = 0
    for i in range(columns.n // sizeof(SourceColumn)):
        column, entry = <SourceColumn*>columns.p + i, entries + i
        if missing_at(column, row):
            entry.head.n = entry.head_key = 0
            if missing_at(column, row) == MISSING_KIND:
                entry.value = value_since(draft, KIND_NONE, draft.scratch.n)
                encode_head(entry, column.name)
                size += entry.head.n
            continue
        draft_slice(draft, column, column.rows + row, &entry.value)
        key = 2 * entry.value.n + entry.value.wrapped + 1
        if entry.head_key != key:
            encode_head(entry, column.name)
            entry.head_key = key
        size += entry.head.n + entry.value.n
    return size


@cython.final
@cython.no_gc
cdef class Strings:
    """The contents of bytes and str objects, which it keeps alive."""

    cdef Vec spans
    cdef Vec owners
    cdef size_t count
    cdef size_t size

    def __dealloc__(self):
        cdef size_t i
        for i in range(self.count):
            Py_XDECREF((<PyObject**>self.owners.p)[i])
        free(self.spans.p)
        free(self.owners.p)

    def __len__(self):
        return self.count

    cdef bint fill(self, PyObject** items, size_t count, bint any_buffer) except -1:
        """Borrow bytes and str items, and with `any_buffer` all that are bytes-like. False at any other."""
        cdef Span* spans = <Span*>vec_extend(&self.spans, count * sizeof(Span))
        cdef PyObject** owners = <PyObject**>vec_extend(&self.owners, count * sizeof(PyObject*))
        cdef size_t i
        for i in range(count):
            if i + OBJECTS_AHEAD < count:
                prefetch(<uintptr_t>items[i + OBJECTS_AHEAD])
                prefetch(<uintptr_t>items[i + OBJECTS_AHEAD] + 64)
            if items[i] == NULL:
                return False
            item = <object>items[i]
            if not text_span(item, spans + i):
                if not any_buffer:
                    return False
                item = borrow(item)
                spans[i] = (<Borrowed>item).span
            Py_INCREF(item)
            owners[i] = <PyObject*>item
            self.count += 1
            self.size += spans[i].n
        return True


def strings_of(items):
    """Borrow the items of a sequence or object array. None unless each is bytes or a str valid in UTF-8."""
    cdef Strings strings = Strings.__new__(Strings)
    cdef Py_buffer view
    if not (type(items) is np.ndarray and items.dtype == object):
        items = np.fromiter(items, object)
    items = np.require(items, None, ["C", "A"]) if not items.flags.carray else items
    PyObject_GetBuffer(items, &view, PyBUF_SIMPLE)
    try:
        return strings if strings.fill(<PyObject**>view.buf, view.len // sizeof(PyObject*), False) else None
    finally:
        PyBuffer_Release(&view)


def numbers_of(list rows not None):
    """Return (values, offsets) for rows that are Python numbers, or lists or tuples of them.

    None unless there are values, all floats or all ints, and all fit. The caller then converts or rejects.
    """
    cdef Buffer values = Buffer(), offsets = Buffer()
    cdef int overflow = 0
    cdef bint is_float = False
    vec_grow(&values.vec, 512)
    vec_append64(&offsets.vec, 0)
    for row in rows:
        if type(row) is not list and type(row) is not tuple:
            row = (row,)
        if (is_float or not values.vec.n) and append_floats(&values.vec, row):
            is_float = values.vec.n > 0
        else:
            for item in row:
                if is_float or not isinstance(item, int):
                    return None
                vec_append64(&values.vec, PyLong_AsLongLongAndOverflow(item, &overflow))
                if overflow:
                    return None
        vec_append64(&offsets.vec, values.vec.n // (4 if is_float else 8))
    return (values.array(FLOAT32 if is_float else INT64), offsets.array(INT64)) if values.vec.n else None


@cython.final
cdef class ColumnEncoder:
    """Turns columns of `count` rows into records. All input is validated before the first is made."""

    cdef Vec columns
    cdef list held
    cdef readonly size_t count
    cdef size_t size_bound      # No record is larger.
    cdef bint is_sequence

    def __cinit__(self, size_t count, columns, bint is_sequence):
        """Each column is (name, values, row offsets, step offsets or None, missing or None). Values are as
        `convert` gives them to `encode_record`, or Strings. `missing` is `Ragged.missing` as bytes.
        """
        cdef Draft draft
        cdef size_t row
        self.held = []
        self.count = count
        self.is_sequence = is_sequence
        for name, values, rows, steps, missing in columns:
            self.add(name, values, rows, steps, missing)
        if self.size_bound > MESSAGE_LIMIT // 2:
            memset(&draft, 0, sizeof(draft))
            try:
                with nogil:
                    for row in range(count):
                        draft_row(&draft, &self.columns, row)
            finally:
                draft_free(&draft)

    def __dealloc__(self):
        free(self.columns.p)

    cdef int add(self, str name, values, rows, steps, bytes missing) except -1:
        if type(values) is list:
            items, values = tuple(values), Strings.__new__(Strings)
            (<Strings>values).fill(PySequence_Fast_ITEMS(items), len(items), True)
        cdef SourceColumn column
        cdef size_t size = 0 if values is None else len(values)
        cdef Borrowed numbers
        if not text_span(name, &column.name):
            raise TypeError("a feature's name is a str")
        self.held.append(name)
        self.size_bound += 64 + column.name.n + 10 * size
        column.values = NULL
        column.steps = NULL
        column.missing = NULL
        if missing is not None:
            if <size_t>len(missing) != self.count:
                raise ValueError("there must be one absence flag for each row")
            self.held.append(missing)
            column.missing = span_of_bytes(missing).p
        if values is None:
            column.kind = KIND_NONE
        elif type(values) is Strings:
            column.kind = KIND_BYTES
            column.values = (<Strings>values).spans.p
            self.held.append(values)
            self.size_bound += (<Strings>values).size
        else:
            column.kind = KIND_FLOAT if values.dtype == np.float32 else KIND_INT64
            numbers = borrow(values)
            self.held.append(numbers)
            column.values = numbers.span.p
            if numbers.span.n != size * (4 if column.kind == KIND_FLOAT else 8):
                raise TypeError("numbers come as a flat int64 or float32 array")
        if steps is not None:
            column.steps = self.hold_offsets(steps, len(steps) - 1, size)
            size = len(steps) - 1
            self.size_bound += 24 * size
            self.is_sequence = True
        column.rows = self.hold_offsets(rows, self.count, size)
        return vec_append(&self.columns, span_at(<uint8_t*>&column, sizeof(column)))

    cdef const int64_t* hold_offsets(self, const int64_t[::1] given, size_t count, size_t limit) except NULL:
        """Return a checked copy of offsets, which no other thread can change."""
        cdef Buffer buffer = Buffer()
        cdef int64_t* offsets
        cdef int64_t last = 0
        cdef size_t i
        if given.shape[0] == 0 or <size_t>given.shape[0] - 1 != count:
            raise ValueError("there must be one offset more than there are rows")
        self.held.append(buffer)
        offsets = <int64_t*>vec_extend(&buffer.vec, 8 * (count + 1))
        for i in range(count + 1):
            offsets[i] = given[i]
            if not last <= offsets[i] <= <int64_t>limit:
                raise ValueError("offsets must rise, and stay within the values")
            last = offsets[i]
        return offsets

    def frames(self, size_t start, size_t stop, size_t max_bytes, bint at_least_one):
        """Frame the rows from `start` on that fit into `max_bytes`. Returns them, and the next row."""
        cdef Buffer out = Buffer()
        cdef Draft draft
        cdef size_t row = start, width = self.columns.n // sizeof(SourceColumn), i, size, features = 0
        cdef uint8_t* at
        cdef RowEntry* entries = <RowEntry*>allocate_zeros(width, sizeof(RowEntry))
        memset(&draft, 0, sizeof(draft))
        draft.is_sequence = self.is_sequence
        stop = min(stop, self.count)
        try:
            with nogil:
                vec_grow(&draft.scratch, 512)
                vec_grow(&out.vec, min(max_bytes, <size_t>1 << 20))
                while row < stop:
                    if self.is_sequence:
                        draft_row(&draft, &self.columns, row)
                        size = draft_size(&draft)
                    else:
                        features = plan_example(&draft, &self.columns, entries, row)
                        size = delimited_size(features)
                    if out.vec.n + size + FRAME_OVERHEAD > max_bytes and (row > start or not at_least_one):
                        break
                    at = vec_extend(&out.vec, size + FRAME_OVERHEAD)
                    store64(at, size)
                    if self.is_sequence:
                        draft_emit(&draft, at + FRAME_HEADER)
                    else:
                        at = emit_head(at + FRAME_HEADER, TAG_1, features)
                        for i in range(width):
                            if entries[i].head.n:
                                at = emit_span(at, span_of_vec(&entries[i].head))
                                at = emit_span(at, value_data(&draft, &entries[i].value))
                    row += 1
                add_frame_crcs(out.vec.p, out.vec.p + out.vec.n)
        finally:
            for i in range(width):
                free(entries[i].head.p)
            free(entries)
            draft_free(&draft)
        return memoryview(out), row
