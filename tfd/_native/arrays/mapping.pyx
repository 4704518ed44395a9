# What a map does for each sample: columns to dicts and back, and the seed of its generator.

cdef object UINT64 = np.dtype(np.uint64), NUMPY_SCALAR = np.generic


def dicts_of(dict columns, Py_ssize_t count):
    """Turn a dict of lists, each of `count` items, into a list of dicts."""
    cdef dict blank = dict.fromkeys(columns), sample
    cdef list samples = [blank.copy() for _ in range(count)], column
    for name, column in columns.items():
        if len(column) != count:
            raise ValueError(f"the column {name!r} has {len(column)} rows, not {count}")
        for sample, item in zip(samples, column):
            sample[name] = item
    return samples


def lists_of(samples):
    """Turn dicts into a dict of lists. Return None unless they are plain dicts with the same keys."""
    cdef list items = list(samples)
    for sample in items:
        if type(sample) is not dict or len(<dict>sample) != len(<dict>items[0]):
            return None
    try:
        return {name: [(<dict>sample)[name] for sample in items] for name in (items[0] if items else ())}
    except KeyError:
        return None


def types_of(items):
    """Return `set(map(type, items))`."""
    cdef set types = set()
    last = None
    for item in items:
        if type(item) is not last:
            last = type(item)
            types.add(last)
    return types


cdef inline bint is_constant(value) noexcept:
    is_plain = type(value) is float or isinstance(value, (bytes, str, int))
    return is_plain or PyObject_TypeCheck(value, <PyTypeObject*>NUMPY_SCALAR)


cdef int gather_given(value, list given, int depth) except -1:
    given.append(value)
    if depth and isinstance(value, dict):
        for item in (<dict>value).values():
            if isinstance(item, (dict, tuple)):
                gather_given(item, given, depth - 1)
            else:
                given.append(item)
    elif depth and isinstance(value, tuple):
        for item in value:
            gather_given(item, given, depth - 1)
    return 0


cdef bint is_unchanged(dict sample, list given) except -1:
    """Return whether a flat dict holds just the values that it was given with."""
    cdef Py_ssize_t at = 0
    for item in sample.values():
        at += 1
        if at == len(given) or item is not given[at] or isinstance(item, (dict, list)):
            return False
    return True


cdef bint is_among(value, list items) except -1:
    for item in items:
        if item is value:
            return True
    return False


cdef object detached(value, bint is_kept, list given, int depth):
    """Return `value`, with a copy of each part that is kept elsewhere and is not `given`."""
    if is_kept and is_among(value, given):
        if not isinstance(value, (dict, list)):
            return value
        is_kept = False
    if not isinstance(value, (dict, list, tuple)):
        is_array = isinstance(value, ndarray)
        if not is_array and not hasattr(type(value), "is_cuda"):
            return bytearray(value) if is_kept and type(value) is bytearray else value
        base = value.base if is_array else value._base
        if not is_kept and base is not None and Py_REFCNT(base) > 2 and not isinstance(base, bytes):
            is_kept = not any([base is item or base is getattr(item, "base", None) for item in given])
        return value if not is_kept else value.copy("K") if is_array else value.clone()
    if not depth:
        return value
    cdef bint is_dict = isinstance(value, dict), is_tuple = isinstance(value, tuple)
    result = shallow_copy(value) if is_kept and not is_tuple else value
    cdef Py_ssize_t at = -1
    for item in dict.values(value) if is_dict else value:
        at += 1
        # An item that is nowhere else has two references: its container's, and `item`.
        if not is_constant(item):
            own = detached(item, is_kept or Py_REFCNT(item) > 2, given, depth - 1)
            if own is not item:
                result = list(value) if is_tuple and result is value else result
                result[list(dict.keys(value))[at] if is_dict else at] = own
            own = None
    if is_tuple and result is not value:
        return value._make(result) if hasattr(value, "_make") else tuple(result)
    return result


def call_detached(function, argument, generator=None, /):
    """Call a user's function. What it keeps of its result is copied, as its next call may overwrite that."""
    cdef list given = []
    gather_given(argument, given, 8)
    result = function(argument) if generator is None else function(argument, generator)
    if result is argument and type(result) is dict and is_unchanged(result, given):
        return result
    return detached(result, Py_REFCNT(result) > 1, given, 8)


cdef inline uint32_t seed_hash(uint32_t value, uint32_t* state, uint32_t factor) noexcept nogil:
    value ^= state[0]
    state[0] *= factor
    value *= state[0]
    return value ^ value >> 16


@cython.final
cdef class SampleSeed:
    """Stands for `np.random.SeedSequence(draw << 128 | key << 64 | position)`, which is slow to make.

    It works out the four words that PCG64 asks for. For anything else it makes the real one.
    """

    cdef uint64_t draw, key, position
    cdef object made

    def __cinit__(self, uint64_t draw, uint64_t key, uint64_t position):
        self.draw, self.key, self.position = draw, key, position

    cdef real(self):
        if self.made is None:
            self.made = np.random.SeedSequence((<object>self.draw << 64 | self.key) << 64 | self.position)
        return self.made

    def __getattr__(self, name):
        return getattr(self.real(), name)

    def __reduce__(self):
        return self.real().__reduce__()

    def generate_state(self, n_words, dtype=np.uint32):
        if n_words != 4 or dtype is not UINT64.type:
            return self.real().generate_state(n_words, dtype)
        cdef uint32_t[6] words = [
            self.position, self.position >> 32, self.key, self.key >> 32, self.draw, self.draw >> 32
        ]
        cdef uint32_t state = 0x43B0D7E5U, mixed
        cdef int source, target
        for target in range(4):     # The first four words are the pool, into which all are then mixed.
            words[target] = seed_hash(words[target], &state, 0x931E8875U)
        for source in range(6 if words[5] else 5 if words[4] else 4):
            for target in range(4):
                if source != target:
                    mixed = 0x4973F715U * seed_hash(words[source], &state, 0x931E8875U)
                    mixed = 0xCA01F9DDU * words[target] - mixed
                    words[target] = mixed ^ mixed >> 16
        result = ndarray(4, UINT64)
        cdef Borrowed held = borrow(result, PyBUF_WRITABLE)
        state = 0x8B51F9DDU
        for target in range(8):
            store32(<uint8_t*>held.span.p + 4 * target, seed_hash(words[target % 4], &state, 0x58F38DEDU))
        return result
