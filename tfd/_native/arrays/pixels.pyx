# Converts the four-byte pixels that image libraries keep (RGBX) to packed RGB.

cdef inline uint64_t two_pixels(const uint8_t* p) noexcept nogil:
    cdef uint64_t both = load64(p)
    return both & 0xFFFFFFULL | both >> 8 & 0xFFFFFF000000ULL


def drop_fourth_bytes(padded, out):
    """Copy pixels of four bytes into `out`, which has three for each."""
    cdef Borrowed source = borrow(padded), target = borrow(out, PyBUF_WRITABLE)
    cdef const uint8_t* p = source.span.p
    cdef uint8_t* to = <uint8_t*>target.span.p
    cdef size_t count = source.span.n // 4, at = 0
    if source.span.n != 4 * count or target.span.n != 3 * count:
        raise ValueError("the buffers do not hold as many pixels")
    with nogil:
        while at + 4 < count:   # Each store spills two bytes into the next pixel.
            store64(to + 3 * at, two_pixels(p + 4 * at))
            store64(to + 3 * at + 6, two_pixels(p + 4 * at + 8))
            at += 4
        while at < count:
            memcpy(to + 3 * at, p + 4 * at, 3)
            at += 1
