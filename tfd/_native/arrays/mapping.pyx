# What a map does for each sample: columns to dicts and back, and the seed of its generator.

cdef object UINT64 = np.dtype(np.uint64)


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
