# Reads the headers of plain image files, decodes plain PNGs, and copies RGB pixels.

cdef extern from "zlib.h" nogil:
    unsigned long zlib_crc32 "crc32"(unsigned long crc, const uint8_t* p, unsigned int n)
    int uncompress(uint8_t* to, unsigned long* room, const uint8_t* p, unsigned long n)

# The chunks that leave a PNG's pixels alone and that Pillow cannot object to, with their lengths.
cdef dict PLAIN_CHUNKS = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"pHYs": 9, b"tIME": 7}


cdef inline size_t big16(const uint8_t* p) noexcept nogil:
    return p[0] << 8 | p[1]


cdef inline size_t big32(const uint8_t* p) noexcept nogil:
    return big16(p) << 16 | big16(p + 2)


def jpeg_header(data):
    """Return the fields of `tfd.image._jpeg.Header` for an 8-bit grayscale or colour JPEG, or None.

    This accepts only a header that can be read in one way: well-known segments without gaps, one of them
    the frame, up to the first scan.
    """
    cdef Borrowed held = borrow(data)
    cdef const uint8_t* p = held.span.p
    cdef size_t frame = 0, at = 2, length, height, width
    cdef uint8_t marker, channels
    if held.span.n < 2 or big16(p) != 0xFFD8:
        return None
    while at + 10 <= held.span.n and p[at] == 0xFF:
        marker, length = p[at + 1], big16(p + at + 2)
        if marker == 0xDA and frame:    # The start of a scan.
            height, width, channels = big16(p + frame + 5), big16(p + frame + 7), p[frame + 9]
            if not height or not width or channels not in (1, 3):
                break
            return height, width, channels, frame + 5, at, p[frame + 1] != 0xC2 and p[at + 4] == channels
        if 0xC0 <= marker <= 0xC2 and not frame and p[at + 4] == 8 and length == 8 + 3 * <size_t>p[at + 9]:
            frame = at                  # 0xC2 is progressive.
        elif length < 2 or not (marker in (0xC4, 0xDB, 0xDD, 0xFE) or 0xE0 <= marker <= 0xEF):
            break                       # It is no table, comment or metadata.
        at += 2 + length
    return None


cdef inline bint chunk_is_intact(const uint8_t* p) noexcept nogil:
    return zlib_crc32(0, p + 4, 4 + big32(p)) == big32(p + 8 + big32(p))


def png_header(data):
    """Return the height, width, colour type and zlib stream of a whole, plain PNG file, or None.

    A plain one has 8 bits a value, is not interlaced, and has only `PLAIN_CHUNKS` beside its data.
    """
    cdef Borrowed held = borrow(data)
    cdef const uint8_t* p = held.span.p
    cdef size_t at = 33, length
    cdef list parts = []
    if held.span.n < at or memcmp(p, b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", 16) or not chunk_is_intact(p + 8):
        return None
    if not big32(p + 16) or not big32(p + 20) or p[24] != 8 or p[26] or p[27] or p[28]:
        return None
    while range_inside(at, 12, held.span.n) and range_inside(at + 12, big32(p + at), held.span.n):
        length = big32(p + at)
        if memcmp(p + at + 4, b"IDAT", 4) == 0:
            parts.append(span_to_bytes(span_at(p + at + 8, length)))
        elif parts:
            if memcmp(p + at, b"\0\0\0\0IEND", 8):
                break
            return big32(p + 20), big32(p + 16), p[25], b"".join(parts)
        elif PLAIN_CHUNKS.get(span_to_bytes(span_at(p + at + 4, 4))) != length or not chunk_is_intact(p + at):
            break
        at += 12 + length
    return None


cdef inline int paeth(int left, int above, int corner) noexcept nogil:
    """Return the one nearest to left + above - corner, in a form that compiles to no branch."""
    cdef int low = min(left, above), high = max(left, above), limit = 3 * corner - left - above
    cdef int nearest = low if high <= limit else corner
    return high if limit <= low else nearest


cdef inline bint unfilter(const uint8_t* p, uint8_t* to, size_t height, size_t n, size_t step) noexcept nogil:
    """Undo the filters of rows of `n` bytes, each after its filter's number. `p` starts with `n` zeros."""
    cdef const uint8_t* above = p
    cdef size_t _row, at
    cdef uint8_t kind
    for _row in range(height):
        kind = p[n]
        p += n + 1
        if kind > 4:
            return False
        for at in range(step if kind & 5 else n):   # All of a row that does not look to the left.
            to[at] = p[at] + (0 if kind < 2 else above[at] >> (kind == 3))
        if kind == 1:
            for at in range(step, n):
                to[at] = p[at] + to[at - step]
        elif kind == 3:
            for at in range(step, n):
                to[at] = p[at] + ((to[at - step] + above[at]) >> 1)
        elif kind == 4:
            for at in range(step, n):
                to[at] = p[at] + paeth(to[at - step], above[at], above[at - step])
        above, to = to, to + n
    return True


def png_pixels(uint32_t height, uint32_t width, uint8_t channels, bytes stream not None):
    """Return the pixels in a plain PNG's zlib stream, or None unless it holds exactly those."""
    pixels = np.empty((height, width, channels), "B")
    cdef Borrowed held = borrow(pixels, PyBUF_WRITABLE)
    cdef size_t n = <size_t>width * channels, stored = len(stream)
    cdef unsigned long size = held.span.n + height, found = size
    cdef const uint8_t* p = stream
    cdef uint8_t* rows
    cdef bint whole
    with nogil:
        rows = <uint8_t*>calloc(n + size, 1)
        whole = n and rows != NULL and uncompress(rows + n, &found, p, stored) == Z_OK and found == size
        whole = whole and unfilter(rows, <uint8_t*>held.span.p, height, n, channels)
        free(rows)
    return pixels if whole else None


cdef void copy_rows(Py_buffer* source, uint8_t* to, bint mirrored) noexcept nogil:
    cdef Py_ssize_t row, at, channel, width = source.shape[1], across = source.strides[1]
    cdef Py_ssize_t deep = source.strides[2], first = (width - 1) * across if mirrored else 0
    cdef const uint8_t* p
    across = -across if mirrored else across
    for row in range(source.shape[0]):
        p = <const uint8_t*>source.buf + row * source.strides[0] + first
        if across == 3 and deep == 1:
            memcpy(to, p, 3 * width)
        elif deep == 1:
            for at in range(width):
                memcpy(to + 3 * at, p + at * across, 3)
        else:
            for at in range(width):
                for channel in range(3):
                    to[3 * at + channel] = p[at * across + channel * deep]
        to += 3 * width


def copy_pixels(pixels, out=None, bint mirrored=False):
    """Copy any view of RGB pixels into the buffer `out`, or into new bytes, and return that.

    NumPy holds the GIL to make bytes, lets it go for the smallest copy, and mirrors ten times as slowly.
    """
    cdef Borrowed source = borrow(pixels, PyBUF_RECORDS_RO)
    if source.view.ndim != 3 or source.view.shape[2] != 3 or source.view.itemsize != 1:
        raise ValueError("these are not RGB pixels")
    result = PyBytes_FromStringAndSize(NULL, source.span.n) if out is None else out
    cdef Borrowed target = borrow(result, PyBUF_SIMPLE if out is None else PyBUF_WRITABLE)
    if target.span.n != source.span.n:
        raise ValueError("the buffers do not hold the same whole rows")
    if source.span.n < NOGIL_BYTES:
        copy_rows(&source.view, <uint8_t*>target.span.p, mirrored)
    else:
        with nogil:
            copy_rows(&source.view, <uint8_t*>target.span.p, mirrored)
    return result
