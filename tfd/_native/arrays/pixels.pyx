# Reads the headers of plain image files, and copies RGB pixels. The decoding is left to libraries.

cdef extern from "zlib.h" nogil:
    unsigned long zlib_crc32 "crc32"(unsigned long crc, const uint8_t* p, unsigned int n)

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


def pixel_bytes(pixels):
    """Return `pixels.tobytes()`. A crop of RGB pixels is copied without the GIL."""
    cdef Borrowed held = borrow(pixels, PyBUF_RECORDS_RO)
    cdef Py_buffer* view = &held.view
    if view.len < NOGIL_BYTES or view.ndim != 3 or view.itemsize != 1:
        return pixels.tobytes()
    if view.strides[2] != 1 or view.strides[1] != view.shape[2]:
        return pixels.tobytes()
    cdef bytes result = PyBytes_FromStringAndSize(NULL, view.len)
    cdef char* to = PyBytes_AS_STRING(result)
    cdef Py_ssize_t row, size = view.shape[1] * view.shape[2]
    with nogil:
        for row in range(view.shape[0]):
            memcpy(to + row * size, <char*>view.buf + row * view.strides[0], size)
    return result


def copy_mirrored(pixels, out, size_t width):
    """Copy rows of `width` three-byte pixels into `out`, each from right to left."""
    cdef Borrowed source = borrow(pixels), target = borrow(out, PyBUF_WRITABLE)
    cdef const uint8_t* p = source.span.p
    cdef uint8_t* to = <uint8_t*>target.span.p
    cdef size_t size = source.span.n, row = 0, at
    if target.span.n != size or not 0 < width <= size // 3 or size % (3 * width):
        raise ValueError("the buffers do not hold the same whole rows")
    with nogil:
        while row < size:
            for at in range(width):
                memcpy(to + row + 3 * at, p + row + 3 * (width - 1 - at), 3)
            row += 3 * width
