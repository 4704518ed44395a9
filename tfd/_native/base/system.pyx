# Declarations of the C headers beside this file.

cdef extern from "base/platform.h" nogil:
    uint32_t load32(const uint8_t* p)
    uint64_t load64(const uint8_t* p)
    void store32(uint8_t* p, uint32_t value)
    void store64(uint8_t* p, uint64_t value)
    uint64_t mul_high(uint64_t a, uint64_t b)
    uint64_t mul_fold(uint64_t a, uint64_t b)
    uint64_t scale_rounded(uint64_t x, uint64_t times, uint64_t over)
    void prefetch(uintptr_t address)
    void touch(const uint8_t* p)
    int load_acquire(int* p)
    void store_release(int* p, int value)
    bint bit_test(const uint8_t* bits, uint64_t i)
    void bit_set(uint8_t* bits, uint64_t i)
    uint64_t now_ns()
    void file_will_need(int fd, uint64_t offset, uint64_t size)

cdef extern from "base/crc32c.h" nogil:
    const char* tfd_crc32c_name
    void tfd_crc32c_init()
    uint32_t tfd_crc32c(uint32_t crc, const uint8_t* p, size_t n)
    uint32_t tfd_crc32c_copy(uint32_t crc, uint8_t* out, const uint8_t* p, size_t n)
    uint32_t tfd_crc32c_table(uint32_t crc, const uint8_t* p, size_t n)

cdef extern from "storage/guard.h" nogil:
    ctypedef struct Region:
        uint8_t* base
        size_t size

    enum: REGION_LIMIT
    size_t page_size
    void kernel_lock()
    void kernel_unlock()
    void guard_init()
    void guard_install()
    void guard_arm()
    Region* region_map(int fd, size_t size, int limit)
    void region_unmap(Region* region)
    bint region_faulted(Region* region)
    void region_prefer_huge_pages(Region* region)
    void region_will_need(Region* region, size_t offset, size_t size)

cdef extern from "storage/shard_check.h" nogil:
    ctypedef struct Expected:
        pass

    int file_is_expected(int fd, const Expected* expected, uint64_t* passed)
    bint region_mark(Region* region, int fd)
    bint region_is_marked(const Region* region)

tfd_crc32c_init()
guard_init()
