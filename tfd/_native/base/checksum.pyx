# CRC-32C and TFRecord's masking of it.

cdef extern from "base/crc32c.h" nogil:
    const char* tfd_crc32c_name
    void tfd_crc32c_init()
    uint32_t tfd_crc32c(uint32_t crc, const uint8_t* p, size_t n)
    uint32_t tfd_crc32c_copy(uint32_t crc, uint8_t* out, const uint8_t* p, size_t n)
    uint32_t tfd_crc32c_table(uint32_t crc, const uint8_t* p, size_t n)

tfd_crc32c_init()
CRC32C_IMPLEMENTATION = tfd_crc32c_name.decode()

# Releasing the GIL costs more than it gains on anything shorter.
cdef enum:
    NOGIL_BYTES = 32768


cdef inline uint32_t crc_mask(uint32_t crc) noexcept nogil:
    return ((crc >> 15) | (crc << 17)) + <uint32_t>0xA282EAD8U


cdef inline uint32_t crc_masked(const uint8_t* p, size_t n) noexcept nogil:
    return crc_mask(tfd_crc32c(0, p, n))


def crc32c(data, uint32_t crc=0):
    """Return the CRC-32C of `data`, continuing from `crc`."""
    cdef Borrowed held = borrow(data)
    if held.span.n < NOGIL_BYTES:
        return tfd_crc32c(crc, held.span.p, held.span.n)
    with nogil:
        crc = tfd_crc32c(crc, held.span.p, held.span.n)
    return crc


def crc32c_table(data, uint32_t crc=0):
    """Compute `crc32c` with the lookup tables that CPUs without the instruction use."""
    cdef Borrowed held = borrow(data)
    return tfd_crc32c_table(crc, held.span.p, held.span.n)


def masked_crc32c(data, uint32_t crc=0):
    """Return the checksum that TFRecord stores for `data`, continuing from the unmasked `crc`."""
    return crc_mask(crc32c(data, crc))
