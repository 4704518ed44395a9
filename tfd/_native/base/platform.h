/* Compiler and system primitives that Cython cannot express. */
#ifndef TFD_PLATFORM_H
#define TFD_PLATFORM_H

#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || !defined(__SIZEOF_INT128__)
#error "tfd needs a little-endian 64-bit CPU"
#endif

static inline uint32_t load32(const uint8_t *p) { uint32_t v; memcpy(&v, p, 4); return v; }
static inline uint64_t load64(const uint8_t *p) { uint64_t v; memcpy(&v, p, 8); return v; }
static inline void store32(uint8_t *p, uint32_t v) { memcpy(p, &v, 4); }
static inline void store64(uint8_t *p, uint64_t v) { memcpy(p, &v, 8); }

static inline uint64_t mul_high(uint64_t a, uint64_t b) { return (uint64_t)(((__uint128_t)a * b) >> 64); }
static inline uint64_t mul_fold(uint64_t a, uint64_t b) { return mul_high(a, b) ^ (a * b); }

static inline uint64_t scale_rounded(uint64_t x, uint64_t times, uint64_t over) {
    return (uint64_t)(((__uint128_t)x * times + over / 2) / over);
}

/* Takes a number because the address is only a guess, and need not lie in any object. */
static inline void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

/* Reads a byte for the fault that this may cause, after the caller's earlier reads. */
static inline void touch(const uint8_t *p) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    (void)*(const volatile uint8_t *)p;
}

static inline int load_acquire(int *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
static inline void store_release(int *p, int v) { __atomic_store_n(p, v, __ATOMIC_RELEASE); }
static inline int bit_test(const uint8_t *bits, uint64_t i) {
    return (__atomic_load_n(bits + (i >> 3), __ATOMIC_RELAXED) >> (i & 7)) & 1;
}
static inline void bit_set(uint8_t *bits, uint64_t i) {
    __atomic_fetch_or(bits + (i >> 3), (uint8_t)(1u << (i & 7)), __ATOMIC_RELAXED);
}

static inline uint64_t nanoseconds(struct timespec t) {
    return (uint64_t)t.tv_sec * 1000000000u + (uint64_t)t.tv_nsec;
}

static inline uint64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return nanoseconds(t);
}

/* Linux cuts a request to read ahead at the device's read-ahead size, which by default is this. */
enum { LARGEST_ADVICE = 128 << 10 };

/* Starts reading a range into the page cache without waiting for it. */
static inline void file_will_need(int fd, uint64_t offset, uint64_t size) {
#ifdef __APPLE__
    struct radvisory advice = {(off_t)offset, size > INT32_MAX ? INT32_MAX : (int)size};
    fcntl(fd, F_RDADVISE, &advice);
#else
    for (uint64_t end = offset + size; offset < end; offset += LARGEST_ADVICE)
        posix_fadvise(fd, (off_t)offset, (off_t)(end - offset < LARGEST_ADVICE ? end - offset : LARGEST_ADVICE),
                      POSIX_FADV_WILLNEED);
#endif
}

#endif
