# The stream order. What it gives is a stored format: never change it. See tfd/_order/stream.py.
#
# The first `length % lanes` stripes, and lanes, have one more item than the others. What is left of the
# stripes after their whole runs makes the last round, in which those lanes take from those stripes.
#
# In an even order, the longer stripes are spread over the data, or an epoch would end on one part of it. And
# a stripe's runs come by a fixed stride and not at random, so that any few rounds cover it evenly.

cdef enum:
    LANE_ROUNDS = 4     # Enough to scatter the lanes, and this is done for every sample.

ctypedef struct StreamRow:
    # What the lanes' items of one number have in common.
    uint64_t item
    uint64_t round
    uint64_t run        # Before each stripe adds a number of its own.
    uint64_t start      # Of the item's part, in the run.
    uint64_t size       # Of that part.
    uint64_t within     # In the part, before each stripe adds a number of its own.


@cython.final
@cython.internal
cdef class Lanes:
    cdef uint64_t length, lanes, run, part, key, items, longer, rounds
    cdef uint64_t shift     # It moves the edges of the stripes and runs from epoch to epoch.
    cdef bint even
    cdef uint64_t stride
    cdef Permutation stripes, long_stripes, short_stripes, runs, parts
    cdef StreamRow row

    cdef start(self, uint64_t length, uint64_t lanes, uint64_t run, uint64_t part, uint64_t key, bint even):
        self.length, self.lanes, self.run, self.part, self.key = length, lanes, run, part, key
        self.items, self.longer = length // lanes, length % lanes
        self.rounds, self.shift = self.items // run, mul_high(scramble(key + 5), length)
        self.row.item, self.row.round = self.items + 1, <uint64_t>-1
        permutation_init(&self.stripes, lanes, key, 0)
        permutation_init(&self.long_stripes, self.longer, key + 1, 0)
        permutation_init(&self.short_stripes, lanes - self.longer, key + 2, 0)
        permutation_init(&self.runs, self.rounds, key + 3, 0)
        self.even = even and (lanes | self.rounds) >> 32 == 0    # Or else products would overflow.
        if self.even and self.rounds:
            # The golden ratio spreads any few of its consecutive multiples most evenly.
            self.stride = mul_high(0x9E3779B97F4A7C15ULL, self.rounds)
            while math.gcd(self.stride, self.rounds) > 1:
                self.stride += 1

    cdef int move_to(self, uint64_t item) except -1 nogil:
        cdef StreamRow* row = &self.row
        cdef uint64_t number = item // self.run, at = item % self.run
        cdef uint64_t size = self.run if number < self.rounds else self.items % self.run
        cdef bint same_part = number == row.round and row.start <= at < row.start + row.size
        if number != row.round:
            if number >= self.rounds:
                row.run = number
            elif self.even:
                row.run = number * self.stride % self.rounds
            else:
                row.run = permutation_at(&self.runs, number, FEISTEL_ROUNDS)
            permutation_rekey(&self.stripes, self.key, number)
        row.item, row.round = item, number
        if not same_part:
            row.start = at - at % self.part if at < size else at
            row.size = min(self.part, size - row.start) if at < size else 1
            if row.size != self.parts.size:
                with gil:
                    permutation_init(&self.parts, row.size, 0, 0)
            permutation_rekey(&self.parts, self.key + 4, item - at + row.start)
        row.within = permutation_at(&self.parts, at - row.start, FEISTEL_ROUNDS)
        return 0

    cdef inline int64_t at(self, uint64_t index) except -1 nogil:
        cdef StreamRow* row = &self.row
        cdef uint64_t lane = index - row.item * self.lanes, stripe, run, longer_before, within, position
        if lane >= self.lanes:
            self.move_to(index // self.lanes)
            lane = index % self.lanes
        run = row.run
        if row.round < self.rounds:
            stripe = permutation_at(&self.stripes, lane, LANE_ROUNDS)
            run = add_below(run, mul_high(scramble(self.key + stripe), self.rounds), self.rounds)
        elif lane < self.longer:
            stripe = permutation_at(&self.long_stripes, lane, LANE_ROUNDS)
            if self.even:
                stripe = ((stripe + 1) * self.lanes - 1) // self.longer
        else:
            stripe = permutation_at(&self.short_stripes, lane - self.longer, LANE_ROUNDS)
            stripe = stripe * self.lanes // (self.lanes - self.longer) if self.even else self.longer + stripe
        longer_before = stripe * self.longer // self.lanes if self.even else min(stripe, self.longer)
        within = mul_high(scramble(self.key ^ (row.round * self.lanes + stripe)), row.size)
        within = row.start + add_below(row.within, within, row.size)
        position = stripe * self.items + longer_before + run * self.run + within
        return add_below(position, self.shift, self.length)


def stream_order(
    const int64_t[::1] indices not None, int64_t length, int64_t lanes, int64_t run, int64_t part,
    uint64_t key, bint even,
):
    """Map indices of the stream order to positions. A run is shuffled in parts of `part` items."""
    cdef Lanes stream = Lanes()
    cdef Buffer buffer = Buffer()
    cdef int64_t* out = <int64_t*>vec_extend(&buffer.vec, 8 * indices.shape[0])
    cdef Py_ssize_t i
    if min(length, lanes, run, part) < 1 or max(length, lanes) > 1LL << 62:
        raise ValueError("a stream order needs sizes from 1 to 2**62")
    stream.start(length, lanes, run, part, key, even)
    with nogil:
        for i in range(indices.shape[0]):
            out[i] = indices[i]
            if <uint64_t>out[i] >= stream.length:
                with gil:
                    raise ValueError(f"{out[i]} is outside an order of {length}")
            out[i] = stream.at(out[i])
    return buffer.array(INT64)
