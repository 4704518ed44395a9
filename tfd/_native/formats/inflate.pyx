# The system's zlib, for what Python's module hides: stopping between blocks, and resuming there.

cdef extern from "zlib.h" nogil:
    ctypedef struct z_stream:
        unsigned char* next_in
        unsigned int avail_in
        unsigned char* next_out
        unsigned int avail_out
        const char* msg
        int data_type

    enum:
        Z_OK
        Z_STREAM_END
        Z_BUF_ERROR
        Z_MEM_ERROR
        Z_NO_FLUSH
        Z_BLOCK

    int inflateInit2(z_stream* stream, int wbits)
    int z_inflate "inflate"(z_stream* stream, int flush)
    int inflateEnd(z_stream* stream)
    int inflatePrime(z_stream* stream, int bits, int value)
    int inflateSetDictionary(z_stream* stream, const unsigned char* window, unsigned int size)
    int inflateGetDictionary(z_stream* stream, unsigned char* window, unsigned int* size)

cdef enum:
    DEFLATE_WINDOW = 32768
    INFLATE_STEP = 1 << 30
    IN_LAST_BLOCK = 64      # Flags of z_stream.data_type, whose low bits count the unused bits of input.
    BETWEEN_BLOCKS = 128


@cython.final
cdef class Inflater:
    """Inflates one stream, for one thread at a time. `wbits` is as in Python's zlib.

    A raw stream can start at any block, given the `window` before it and the `bits` low bits of `value`
    that the block has in the byte before the first whole one.
    """

    cdef z_stream stream
    cdef bint ready
    cdef readonly bint ended
    cdef readonly object error

    def __cinit__(self, int wbits, window=b"", int bits=0, int value=0):
        cdef Borrowed held = borrow(window)
        cdef int status
        if held.span.n > DEFLATE_WINDOW or not 0 <= bits < 8:
            raise ValueError("not a position in a deflate stream")
        status = inflateInit2(&self.stream, wbits)
        self.ready = status == Z_OK
        if status == Z_OK and bits:
            status = inflatePrime(&self.stream, bits, value)
        if status == Z_OK and held.span.n:
            status = inflateSetDictionary(&self.stream, held.span.p, held.span.n)
        if status == Z_MEM_ERROR:
            raise MemoryError()
        if status != Z_OK:
            raise ValueError("zlib refuses these settings")

    def __dealloc__(self):
        if self.ready:
            inflateEnd(&self.stream)

    def inflate(self, data, uint8_t[::1] out not None, int64_t pause=-1):
        """Inflate into `out`. Returns the bytes consumed and produced, and the unused bits or -1.

        With `pause`, it stops at the first block boundary after that many bytes of this call's output, and
        only then reports the unused bits. Corrupt input sets `error`; the output before it is in `out`.
        """
        cdef Borrowed held = borrow(data)
        cdef z_stream* stream = &self.stream
        cdef size_t available = min(held.span.n, <size_t>INFLATE_STEP)
        cdef size_t capacity = min(<size_t>out.shape[0], <size_t>INFLATE_STEP)
        cdef int status, bits = -1
        if not capacity or self.ended or self.error is not None:
            return 0, 0, -1
        stream.next_in, stream.avail_in = <unsigned char*>held.span.p, available
        stream.next_out, stream.avail_out = &out[0], capacity
        with nogil:
            while True:
                status = z_inflate(stream, Z_NO_FLUSH if pause < 0 else Z_BLOCK)
                if status != Z_OK or pause < 0 or not stream.data_type & BETWEEN_BLOCKS:
                    break
                if <int64_t>(capacity - stream.avail_out) >= pause and not stream.data_type & IN_LAST_BLOCK:
                    bits = stream.data_type & 7
                    break
        if status == Z_MEM_ERROR:
            raise MemoryError()
        self.ended = status == Z_STREAM_END
        if status != Z_OK and status != Z_STREAM_END and status != Z_BUF_ERROR:
            self.error = "it needs a dictionary" if stream.msg == NULL else stream.msg.decode("latin-1")
        return available - stream.avail_in, capacity - stream.avail_out, bits

    def window(self):
        """Return the last 32 KiB of output, or all of it if there is less."""
        cdef uint8_t window[DEFLATE_WINDOW]
        cdef unsigned int size = 0
        inflateGetDictionary(&self.stream, window, &size)
        return span_to_bytes(span_at(window, size))
