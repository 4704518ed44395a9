# Equality between bytes and str. It is compiled because np.isin compares every row with every wanted value.

cdef inline object utf8_of(text, Span* span):
    if isinstance(text, bytes):
        span[0] = span_at(<const uint8_t*>PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text))
        return text
    return key_text(text, span)


cdef class EqualAsText:
    """A base for subclasses of bytes and of str, which makes them equal to the other's spelling in UTF-8."""

    def __richcmp__(self, other, int op):
        cdef Span own, theirs
        base = bytes if isinstance(self, bytes) else str
        if op not in (Py_EQ, Py_NE) or not isinstance(other, str if base is bytes else bytes):
            return (<PyTypeObject*>base).tp_richcompare(self, other, op)
        first, second = utf8_of(self, &own), utf8_of(other, &theirs)
        return (first is not None and second is not None and span_equal(own, theirs)) == (op == Py_EQ)
