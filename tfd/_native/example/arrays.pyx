# Joins arrays that are stored as bytes values, raw or as TensorProtos, into one.

cdef inline bint tensor_content(
    Span* value, uint64_t dtype, const int64_t* shape, size_t rank, uint64_t* length
) noexcept nogil:
    """Narrow a TensorProto to its content, if it is laid out as by `serialize_tensor` and fits the shape.

    `length` gets the size of the axis that is -1 in the shape.
    """
    cdef Span rest = value[0], axes, axis
    cdef uint64_t number
    cdef size_t size, i
    if rest.n < 2 or rest.p[0] != 0x08 or rest.p[1] != dtype:
        return False
    rest = span_after(rest, 2)
    size = wire_expect(rest, TAG_2, &axes)
    if not size:
        return False
    rest = span_after(rest, size)
    for i in range(rank):
        size, number = wire_expect(axes, TAG_2, &axis), 0
        if not size:
            return False
        axes = span_after(axes, size)
        if axis.n and axis.p[0] == 0x08 and axis.n > 1:
            axis = span_after(axis, 1)
            if not wire_varint(&axis, &number):
                return False
        if axis.n or (shape[i] >= 0 and number != <uint64_t>shape[i]):
            return False
        if shape[i] < 0:
            length[0] = number
    value[0] = rest
    return not axes.n and (not rest.n or wire_expect(rest, 0x22, value) == rest.n)


cdef void join_spans(uint8_t* out, const Span* spans, size_t count) noexcept nogil:
    cdef size_t i
    for i in range(count):
        copy_short(out, spans[i])
        out += spans[i].n


def join_arrays(Batch values not None, uint64_t dtype, const int64_t[::1] shape not None, uint64_t unit):
    """Return the arrays' bytes end to end and their offsets in units, or None if one is unusual or wrong.

    `dtype` is TensorFlow's number for it, or 0 for raw bytes. An array is `unit` bytes, or any multiple of
    that if an axis is -1.
    """
    cdef Buffer contents = Buffer(), offsets = Buffer()
    cdef Span* content = <Span*>vec_extend(&contents.vec, values.count * sizeof(Span))
    cdef uint64_t* ends = <uint64_t*>vec_extend(&offsets.vec, (values.count + 1) * 8)
    cdef size_t i, rank = shape.shape[0]
    cdef uint64_t length
    cdef bint varies = False
    for i in range(rank):
        varies |= shape[i] < 0
    ends[0] = 0
    for i in range(values.count):
        content[i] = values.record(i)
        length = content[i].n // unit if varies and unit else 1
        if dtype and not tensor_content(&content[i], dtype, &shape[0] if rank else NULL, rank, &length):
            return None
        if mul_high(length, unit) or length * unit != content[i].n:
            return None
        ends[i + 1] = ends[i] + length
    data = np.empty(ends[values.count] * unit, np.uint8)    # NumPy asks for huge pages, which fill faster.
    cdef Borrowed target = borrow(data, PyBUF_WRITABLE)
    cdef uint8_t* out = <uint8_t*>target.span.p
    if target.span.n < NOGIL_BYTES:
        join_spans(out, content, values.count)
    else:
        with nogil:
            join_spans(out, content, values.count)
    return data, offsets.array(INT64)
