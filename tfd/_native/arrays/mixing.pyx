# Which sample of which source each position of a mix is. That is a stored format: never change it.

# How a source is drawn from. Each field that ends in `key` selects one kind of permutation.
ctypedef struct Source:
    uint64_t size
    uint64_t count      # Draws in an epoch.
    uint64_t block      # So many neighbours are drawn together. With 0, `key` permutes them one by one.
    uint64_t key, stripes_key, longer_key, blocks_key, shift_key


def interleave(const int64_t[::1] values not None, const int64_t[::1] counts not None):
    """Assign range(sum(counts)) to sources so that each gets its count, evenly spread.

    Returns each number's source, and how many lower values that source has. Of the `left` numbers that
    earlier sources leave, a source has round(x * count / left) of those below x.
    """
    cdef size_t count = values.shape[0], waiting = count, kept, i, source
    cdef Buffer sources = Buffer(), ranks = Buffer(), scratch = Buffer()
    cdef int64_t* source_of = <int64_t*>vec_extend(&sources.vec, 8 * count)
    cdef int64_t* rank_of = <int64_t*>vec_extend(&ranks.vec, 8 * count)
    cdef uint64_t* pairs = <uint64_t*>vec_extend(&scratch.vec, 16 * count)  # A row, and its x.
    cdef uint64_t left = 0, own, ratio, row, x, before, rest, over
    for i in range(<size_t>counts.shape[0]):
        if counts[i] < 0 or (left + counts[i]) >> 62:
            raise ValueError("the counts are negative, or too large")
        left += counts[i]
    for i in range(count):
        if <uint64_t>values[i] >= left:
            raise ValueError(f"{values[i]} is outside a range of {left}")
        pairs[2 * i], pairs[2 * i + 1] = i, values[i]
    with nogil:
        for source in range(<size_t>counts.shape[0]):
            if not waiting or not left:
                break
            own, kept = counts[source], 0
            ratio = scale_rounded(own, 1ULL << 63, left)
            for i in range(waiting):
                row, x = pairs[2 * i], pairs[2 * i + 1]
                before = mul_high(2 * x, ratio)  # Saves a division, and is at most 1 too small.
                rest = x * own + left // 2 - before * left
                over = rest >= left
                before, rest = before + over, rest - (left & -over)
                if rest + own >= left:
                    source_of[row], rank_of[row] = source, before
                else:
                    pairs[2 * kept], pairs[2 * kept + 1] = row, x - before
                    kept += 1
            waiting, left = kept, left - own
    return sources.array(INT64), ranks.array(INT64)


cdef uint64_t permuted(uint64_t x, uint64_t size, uint64_t key, uint64_t salt) noexcept nogil:
    """Do `permute` for one number."""
    cdef Permutation p
    p.size, p.a = size, <uint64_t>sqrt(<double>size)
    while p.a * p.a < size:
        p.a += 1
    p.b = (size + p.a - 1) // p.a
    permutation_rekey(&p, key, salt)
    return permutation_at(&p, x, FEISTEL_ROUNDS)


cdef uint64_t in_blocks(const Source* s, uint64_t number, uint64_t at) noexcept nogil:
    """Return the position of draw `at` in the pass with this number, which is a permutation of blocks.

    The blocks are divided into as many stripes as an epoch takes blocks, and each round takes one from
    every stripe. So an epoch covers sorted data evenly, however little of it is drawn.
    """
    cdef uint64_t whole = s.size // s.block, stripes = min(s.count, s.size) // s.block
    cdef uint64_t rounds = whole // stripes, extra = whole % stripes, turn, stripe, first, end
    if at < whole * s.block:  # The short block comes last.
        turn, stripe = at // s.block // stripes, at // s.block % stripes
        if turn < rounds:
            stripe = permuted(stripe, stripes, s.stripes_key, number * rounds + turn)
        else:  # A last round visits the stripes that have one more block.
            stripe = ((permuted(stripe, extra, s.longer_key, number) + 1) * stripes - 1) // extra
        first = stripe * rounds + stripe * extra // stripes
        end = (stripe + 1) * rounds + (stripe + 1) * extra // stripes
        first += permuted(turn, end - first, s.blocks_key, number * stripes + stripe)
        at = first * s.block + at % s.block
    # The shift moves the blocks' edges from pass to pass.
    return add_below(at, permuted(0, s.size, s.shift_key, number), s.size)


def drawn(
    const uint64_t[:, ::1] table not None, const int64_t[::1] sources not None,
    const int64_t[::1] draws not None,
):
    """Return the position that each draw from a source gives. The `table` has a Source in each row."""
    cdef Buffer buffer = Buffer()
    cdef size_t count = draws.shape[0], i
    cdef int64_t* out = <int64_t*>vec_extend(&buffer.vec, 8 * count)
    cdef const Source* s
    cdef int64_t number, at
    if table.shape[1] * 8 != sizeof(Source) or <size_t>sources.shape[0] != count:
        raise ValueError("a source has 8 fields, and each draw needs a source")
    with nogil:
        for i in range(count):
            s = <const Source*>&table[sources[i], 0] if 0 <= sources[i] < table.shape[0] else NULL
            if s == NULL or not 0 < s.size <= 1ULL << 62 or s.block > min(s.count, s.size):
                raise ValueError("a draw is from a source that is not there, or is shorter than a block")
            number = draws[i] // <int64_t>s.size - (draws[i] % <int64_t>s.size < 0)
            at = draws[i] - number * s.size
            out[i] = in_blocks(s, number, at) if s.block else permuted(at, s.size, s.key, number)
    return buffer.array(INT64)
