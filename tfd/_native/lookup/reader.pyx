# What the TFRecord and tar readers share: their faults, and the loop that recovers from them.

class ReadFault(Exception):
    """The bytes at a position (the one argument) are not what the index describes."""


class NotAnExample(Exception):
    """The record at a position (the one argument) is valid, but is not an Example."""


cdef tuple FAULTS = (IndexFault, ReadFault, NotAnExample, FileNotFoundError)

# The readers' public methods.
cdef enum Method:
    FIND
    GET_AT
    GET
    FEATURE
    FEATURE_LIST
    WILL_NEED
    GATHER
    PLACES


@cython.internal
cdef class Reader:
    """Reads the rows of `table` from `shards`.

    When a method meets one of FAULTS, it calls `recover(fault)`, unless that is None. The callback raises
    the true cause, or returns a new reader on which the call is repeated. It must limit its own attempts.
    """

    cdef KeyTable table
    cdef Shards shards
    cdef object recover

    cdef object attempt(self, Method method, target, argument):
        """Run a method once. `target` is a key, a position or an array of positions."""
        raise NotImplementedError

    @cython.final
    cdef inline object call(self, Method method, target, argument=None):
        """Run a method, recovering from faults."""
        while True:
            try:
                if method == FIND:
                    return self.table.position_of(target, None)
                return self.attempt(method, target, argument)
            except FAULTS as caught:
                if self.recover is None:
                    raise
                fault = caught.with_traceback(None)
            # Outside the handler, so that the fault is not chained to the error that the user sees.
            self = <Reader?>self.recover(fault)

    def find(self, key, /):
        """Return the position of the last row with this key, or -1."""
        return self.call(FIND, key)

    def feature(self, key, name, /):
        """Return the first value of a feature, or the content of a tar field. None if there is none."""
        return self.call(FEATURE, key, name)

    def will_need(self, object positions not None, /):
        """Start reading these rows from the disk, without waiting."""
        self.call(WILL_NEED, positions)
