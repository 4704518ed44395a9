# Turns records straight into samples and columns, for small reads, whose time would otherwise go to Python.
# Whatever is unusual gives None, and the caller's general path then reads it or explains the error.

cdef object shaped(Kind kind, Vec* values, shape):
    """Take a column's numbers as an array of this shape, or with None as a flat one."""
    cdef Buffer buffer = take_buffer(values)
    if shape is None:
        shape = buffer.vec.n // item_size(kind)
    return ndarray(shape, INT64 if kind == KIND_INT64 else FLOAT32, buffer)


cdef object values_to_array(Values* values):
    """Return a feature's values as an array, or None if it has no kind."""
    if values.kind == KIND_NONE:
        return None
    cdef Buffer buffer = Buffer.__new__(Buffer)
    cdef int64_t count = append_values(&buffer.vec, values)
    is_found(FOUND if count >= 0 else MALFORMED)
    if values.kind == KIND_BYTES:
        return spans_to_objects(<const Span*>buffer.vec.p, count, None)
    return ndarray(count, INT64 if values.kind == KIND_INT64 else FLOAT32, buffer)


cdef dict unspecified_sample(Span record):
    """Return each feature of an Example as an array or a list of bytes. None if it has feature lists."""
    cdef Pieces entries = pieces_in(record, MAP_FEATURE_LISTS), feature
    cdef Values values
    cdef Span name
    cdef dict sample = {}
    if entry_next(&entries, &name, &feature) != DONE:
        return None
    entries = pieces_in(record, MAP_FEATURES)
    try:
        while is_found(entry_next(&entries, &name, &feature)):
            is_found(FOUND if values_open(&values, feature) else MALFORMED)
            is_numbers = values.kind == KIND_FLOAT or values.kind == KIND_INT64
            sample[span_to_str(name)] = values_to_array(&values) if is_numbers else values_to_list(&values)
    except MalformedMessage:
        return None
    return sample or None


@cython.final
cdef class Prepared:
    """A parser with a name and a shape for each column. The shape None is any number of values.

    `ragged(values, offsets)` makes the columns of that kind.
    """

    cdef Parser parser
    cdef tuple names, shapes
    cdef object ragged, one_int, one_float  # Indexing an array is the quickest way to a NumPy scalar.
    cdef Buffer scalar

    def __cinit__(self, Parser parser not None, tuple names not None, tuple shapes not None, ragged):
        if parser.has_lists or not <size_t>len(names) == <size_t>len(shapes) == parser.width:
            raise ValueError("there must be a name and a shape for each column, and no feature list")
        self.parser, self.names, self.shapes, self.ragged = parser, names, shapes, ragged
        self.scalar = Buffer()
        vec_append64(&self.scalar.vec, 0)
        self.one_int, self.one_float = self.scalar.array(INT64), self.scalar.array(FLOAT32)

    cpdef dict sample_of(self, payload, bint copy):
        """Return one record's values, or None if it does not fit."""
        cdef Parsed parsed = self.parser.parse([Batch([payload])])[0]
        if parsed.stop.problem:
            return None
        cdef dict sample = {}
        cdef Vec* values
        cdef Kind kind
        cdef size_t i
        for i in range(parsed.width):
            values, kind, shape = &parsed.outputs[i].values, self.parser.specs[i].kind, self.shapes[i]
            is_scalar = shape is not None and not shape and values.n == item_size(kind)
            if is_scalar and kind != KIND_BYTES:
                with cython.critical_section(self):
                    memcpy(self.scalar.vec.p, values.p, values.n)
                    value = self.one_int[0] if kind == KIND_INT64 else self.one_float[0]
            elif kind != KIND_BYTES:
                value = shaped(kind, values, shape)
            elif is_scalar and copy:
                value = copy_out((<Span*>values.p)[0])
            else:
                value = parsed.take(i, "bytes" if copy else "views")[0]
                value = (value if shape is None else value.reshape(shape)).tolist()
            sample[self.names[i]] = value
        return sample

    cpdef dict columns(self, Batch batch, bint copy):
        """Return a batch's columns, or None if a record does not fit."""
        cdef Parsed parsed = self.parser.parse([batch])[0]
        if parsed.stop.problem:
            return None
        cdef dict columns = {}
        cdef tuple rows = (batch.count,)
        cdef Vec* values
        cdef size_t i
        for i in range(parsed.width):
            values, shape = &parsed.outputs[i].values, self.shapes[i]
            if shape is not None and self.parser.specs[i].kind != KIND_BYTES:
                column = shaped(self.parser.specs[i].kind, values, rows + tuple(shape))
            elif shape is not None and not shape and copy:
                column = spans_to_objects(<Span*>values.p, values.n // sizeof(Span), None)
            else:
                column, offsets, _ = parsed.take(i, "bytes" if copy else "views")
                if shape is None:
                    column = self.ragged(column, offsets)
                    if parsed.outputs[i].missing.n:
                        column.missing = parsed.take_missing(i)
                elif shape:
                    column = column.reshape(batch.count, *shape)
            columns[self.names[i]] = column
        return columns
