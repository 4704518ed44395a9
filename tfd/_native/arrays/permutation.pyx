# Keyed permutations in constant memory. The orders that they give are a stored format: never change them.
#
# A Feistel network over pairs (x mod b, x div b) permutes at least n numbers, and repeating it until the
# result is below n permutes n (Black and Rogaway's cycle walking). It mixes tiny sets poorly, so those are
# shuffled.

cdef enum:
    SHUFFLED_UP_TO = 64
    FEISTEL_ROUNDS = 12
    PERMUTED_TOGETHER = 64
    NOGIL_NUMBERS = 256

ctypedef struct Permutation:
    uint64_t size
    uint64_t a
    uint64_t b
    uint64_t keys[FEISTEL_ROUNDS]
    uint8_t table[SHUFFLED_UP_TO]


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ULL
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ULL
    return x ^ x >> 32


cdef inline uint64_t next_random(uint64_t* state) noexcept nogil:
    state[0] += 0x9E3779B97F4A7C15ULL
    return scramble(state[0])


cdef void permutation_rekey(Permutation* p, uint64_t key, uint64_t salt) noexcept nogil:
    cdef uint64_t state = scramble(key ^ scramble(salt + p.size * 0x9E3779B97F4A7C15ULL)), i, j
    if p.size > SHUFFLED_UP_TO:
        for i in range(<uint64_t>FEISTEL_ROUNDS):
            p.keys[i] = next_random(&state)
        return
    for i in range(p.size):
        j = mul_high(next_random(&state), i + 1)
        p.table[i] = <uint8_t>i
        p.table[i], p.table[j] = p.table[j], p.table[i]


cdef inline uint64_t add_below(uint64_t a, uint64_t b, uint64_t size) noexcept nogil:
    """Return (a + b) % size, for numbers below size."""
    a += b
    return a - size if a >= size else a


cdef inline uint64_t feistel_step(uint64_t half, uint64_t other, uint64_t key, uint64_t size) noexcept nogil:
    return add_below(half, mul_high(scramble(other + key), size), size)


cdef inline uint64_t permutation_at(const Permutation* p, uint64_t x, int rounds) noexcept nogil:
    if p.size <= SHUFFLED_UP_TO:
        return p.table[x]
    cdef uint64_t high = x // p.b, low = x % p.b
    cdef int i
    while True:
        for i in range(0, rounds, 2):
            high = feistel_step(high, low, p.keys[i], p.a)
            low = feistel_step(low, high, p.keys[i + 1], p.b)
        x = high * p.b + low
        if x < p.size:
            return x


cdef void permutation_apply(const Permutation* p, uint64_t* numbers, size_t count) noexcept nogil:
    """Permute a few numbers a round at a time. One number's rounds would each wait for the last."""
    cdef uint64_t highs[PERMUTED_TOGETHER]
    cdef uint64_t lows[PERMUTED_TOGETHER]
    cdef size_t i
    cdef int turn
    if p.size <= SHUFFLED_UP_TO:
        for i in range(count):
            numbers[i] = p.table[numbers[i]]
        return
    for i in range(count):
        highs[i], lows[i] = numbers[i] // p.b, numbers[i] % p.b
    for turn in range(0, <int>FEISTEL_ROUNDS, 2):
        for i in range(count):
            highs[i] = feistel_step(highs[i], lows[i], p.keys[turn], p.a)
        for i in range(count):
            lows[i] = feistel_step(lows[i], highs[i], p.keys[turn + 1], p.b)
    for i in range(count):
        numbers[i] = highs[i] * p.b + lows[i]
        if numbers[i] >= p.size:
            numbers[i] = permutation_at(p, numbers[i], FEISTEL_ROUNDS)


cdef void permute_all(
    Permutation* p, uint64_t key, const int64_t* salts, uint64_t* numbers, size_t count
) noexcept nogil:
    cdef size_t start = 0, stop
    cdef int64_t salt = 0
    while start < count:
        if salts and salts[start] != salt:
            salt = salts[start]
            permutation_rekey(p, key, salt)
        stop = start + 1
        while stop < min(count, start + PERMUTED_TOGETHER) and (not salts or salts[stop] == salt):
            stop += 1
        permutation_apply(p, numbers + start, stop - start)
        start = stop


cdef int permutation_init(Permutation* p, uint64_t size, uint64_t key, uint64_t salt) except -1:
    p.size = size
    p.a = math.isqrt(max(size, <uint64_t>1) - 1) + 1
    p.b = (p.size + p.a - 1) // p.a
    permutation_rekey(p, key, salt)
    return 0


def permute(const int64_t[::1] values not None, int64_t size, uint64_t key, const int64_t[::1] salts=None):
    """Map each number through a permutation of range(size). Each salt gives an unrelated permutation."""
    cdef Permutation p
    cdef Py_ssize_t i, count = values.shape[0]
    cdef Buffer buffer = Buffer()
    cdef int64_t* out = <int64_t*>vec_extend(&buffer.vec, 8 * count)
    cdef bint salted = salts is not None
    if not 0 < size <= 1LL << 62 or (salted and salts.shape[0] != count):
        raise ValueError("a permutation needs a size from 1 to 2**62, and a salt for each number")
    permutation_init(&p, size, key, 0)
    for i in range(count):
        out[i] = values[i]
        if <uint64_t>out[i] >= p.size:
            raise ValueError(f"{out[i]} is outside a permutation of {size}")
    cdef const int64_t* each_salt = &salts[0] if salted and count else NULL
    if count < NOGIL_NUMBERS:
        permute_all(&p, key, each_salt, <uint64_t*>out, count)
    else:
        with nogil:
            permute_all(&p, key, each_salt, <uint64_t*>out, count)
    return buffer.array(INT64)
