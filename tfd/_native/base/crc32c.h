/* CRC-32C in hardware where the CPU has it, chosen at run time. Self-contained, so that tests can
 * compile it for another architecture. Call tfd_crc32c_init once first. */
#ifndef TFD_CRC32C_H
#define TFD_CRC32C_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

static uint32_t crc_slices[8][256];

static inline uint32_t crc_times_x(uint32_t c) { return (c >> 1) ^ ((c & 1) ? 0x82F63B78u : 0); }

static uint32_t tfd_crc32c_table(uint32_t crc, const uint8_t *p, size_t n) {
    crc = ~crc;
    for (; n >= 8; p += 8, n -= 8) {
        uint64_t w;
        memcpy(&w, p, 8);
        w ^= crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= crc_slices[7 - i][(w >> (8 * i)) & 0xff];
    }
    for (; n; p++, n--) crc = crc_slices[0][(crc ^ *p) & 0xff] ^ (crc >> 8);
    return ~crc;
}

static uint32_t (*tfd_crc32c)(uint32_t, const uint8_t *, size_t) = tfd_crc32c_table;

static uint32_t crc_copy_plain(uint32_t crc, uint8_t *out, const uint8_t *p, size_t n) {
    memcpy(out, p, n);
    return tfd_crc32c(crc, out, n);
}

/* Copies to `out`, and returns the CRC of exactly what it stored, even if the source is changing. */
static uint32_t (*tfd_crc32c_copy)(uint32_t, uint8_t *, const uint8_t *, size_t) = crc_copy_plain;
static const char *tfd_crc32c_name = "table";

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_HARDWARE "sse4.2"
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_STEP8(c, w) _mm_crc32_u64(c, w)
#define CRC_STEP4(c, w) _mm_crc32_u32((uint32_t)(c), w)
#define CRC_STEP1(c, b) _mm_crc32_u8((uint32_t)(c), b)
static int crc_hardware_present(void) { return __builtin_cpu_supports("sse4.2"); }
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#define CRC_HARDWARE "armv8"
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_STEP8(c, w) __builtin_arm_crc32cd((uint32_t)(c), w)
#define CRC_STEP4(c, w) __builtin_arm_crc32cw((uint32_t)(c), w)
#define CRC_STEP1(c, b) __builtin_arm_crc32cb((uint32_t)(c), b)
#else
#include <arm_acle.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_STEP8(c, w) __crc32cd((uint32_t)(c), w)
#define CRC_STEP4(c, w) __crc32cw((uint32_t)(c), w)
#define CRC_STEP1(c, b) __crc32cb((uint32_t)(c), b)
#endif
#ifdef __APPLE__
static int crc_hardware_present(void) { return 1; }
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
static int crc_hardware_present(void) { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
#endif
#endif

#ifdef CRC_HARDWARE

/* The instruction takes three cycles but can start on every cycle, so three streams run side by side.
 * They are joined by advancing one register over the next stream's length in zeros, which is linear
 * in the register and so is four table look-ups. */
enum { CRC_LONG = 4096, CRC_SHORT = 256 };
static uint32_t crc_over_long[4][256], crc_over_short[4][256];

static void crc_fill_advance(uint32_t table[4][256], size_t zeros) {
    for (int bit = 0; bit < 32; bit++) {
        uint32_t c = 1u << bit, *row = table[bit / 8];
        int step = 1 << (bit % 8);
        for (size_t i = 0; i < zeros; i += 8)
            c = crc_slices[7][c & 0xff] ^ crc_slices[6][(c >> 8) & 0xff] ^
                crc_slices[5][(c >> 16) & 0xff] ^ crc_slices[4][c >> 24];
        for (int low = 0; low < step; low++) row[step + low] = row[low] ^ c;
    }
}

static inline uint32_t crc_advance(uint32_t table[4][256], uint32_t c) {
    return table[0][c & 0xff] ^ table[1][(c >> 8) & 0xff] ^ table[2][(c >> 16) & 0xff] ^ table[3][c >> 24];
}

static inline uint64_t crc_word(const uint8_t *p) { uint64_t w; memcpy(&w, p, 8); return w; }

CRC_TARGET static inline uint64_t crc_three(uint64_t a, const uint8_t *p, size_t each, uint32_t over[4][256], int more) {
    uint64_t b = 0, c = 0;
    for (size_t i = 0; i < each; i += 8) {
        /* The CPU's own prefetcher stops at each page's end. This keeps one round ahead. */
        if (more) __builtin_prefetch(p + 3 * each + 3 * i, 0, 2);
        a = CRC_STEP8(a, crc_word(p + i));
        b = CRC_STEP8(b, crc_word(p + each + i));
        c = CRC_STEP8(c, crc_word(p + 2 * each + i));
    }
    return crc_advance(over, crc_advance(over, (uint32_t)a) ^ (uint32_t)b) ^ (uint32_t)c;
}

CRC_TARGET static inline uint32_t crc_in_one_stream(uint64_t c, const uint8_t *p, size_t n) {
    for (; n >= 8; p += 8, n -= 8) c = CRC_STEP8(c, crc_word(p));
    if (n >= 4) {
        uint32_t w;
        memcpy(&w, p, 4);
        c = CRC_STEP4(c, w);
        p += 4, n -= 4;
    }
    for (; n; p++, n--) c = CRC_STEP1(c, *p);
    return ~(uint32_t)c;
}

CRC_TARGET static uint32_t crc_hardware(uint32_t crc, const uint8_t *p, size_t n) {
    uint64_t c = (uint32_t)~crc;
    for (; n >= 3 * CRC_LONG; p += 3 * CRC_LONG, n -= 3 * CRC_LONG)
        c = crc_three(c, p, CRC_LONG, crc_over_long, n >= 6 * CRC_LONG);
    for (; n >= 3 * CRC_SHORT; p += 3 * CRC_SHORT, n -= 3 * CRC_SHORT)
        c = crc_three(c, p, CRC_SHORT, crc_over_short, 0);
    return crc_in_one_stream(c, p, n);
}

/* In one pass the CRC is free, since the loop waits for memory. The CPU's own prefetcher stops at each
 * page's end, so the next three pages are prefetched explicitly. */
CRC_TARGET static uint32_t crc_copy_hardware(uint32_t crc, uint8_t *out, const uint8_t *p, size_t n) {
    uint64_t a = (uint32_t)~crc;
    for (; n >= 3 * CRC_LONG; p += 3 * CRC_LONG, out += 3 * CRC_LONG, n -= 3 * CRC_LONG) {
        uint64_t b = 0, c = 0;
        for (size_t line = 0; line < CRC_LONG; line += 64) {
            for (size_t ahead = 3 * CRC_LONG + line; ahead < 6 * CRC_LONG && ahead < n; ahead += CRC_LONG)
                __builtin_prefetch(p + ahead, 0, 2);
            for (size_t i = line; i < line + 64; i += 8) {
                uint64_t x = crc_word(p + i), y = crc_word(p + CRC_LONG + i), z = crc_word(p + 2 * CRC_LONG + i);
                __asm__("" : "+r"(x), "+r"(y), "+r"(z)); /* Each word is loaded once. */
                a = CRC_STEP8(a, x), b = CRC_STEP8(b, y), c = CRC_STEP8(c, z);
                memcpy(out + i, &x, 8), memcpy(out + CRC_LONG + i, &y, 8), memcpy(out + 2 * CRC_LONG + i, &z, 8);
            }
        }
        a = crc_advance(crc_over_long, crc_advance(crc_over_long, (uint32_t)a) ^ (uint32_t)b) ^ (uint32_t)c;
    }
    return crc_copy_plain(~(uint32_t)a, out, p, n);
}

#endif

/* No Mac has these instructions, and older compilers do not know them. */
#if defined(__x86_64__) && !defined(__APPLE__) && (__GNUC__ >= 9 || __clang_major__ >= 11)
#define CRC_FOLDS
#include "crc32c_fold.h"
#endif

static void tfd_crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t c = byte;
        for (int bit = 0; bit < 8; bit++) c = crc_times_x(c);
        crc_slices[0][byte] = c;
    }
    for (int slice = 1; slice < 8; slice++)
        for (int byte = 0; byte < 256; byte++) {
            uint32_t c = crc_slices[slice - 1][byte];
            crc_slices[slice][byte] = crc_slices[0][c & 0xff] ^ (c >> 8);
        }
#ifdef CRC_HARDWARE
    if (crc_hardware_present()) {
        crc_fill_advance(crc_over_long, CRC_LONG);
        crc_fill_advance(crc_over_short, CRC_SHORT);
        tfd_crc32c = crc_hardware;
        tfd_crc32c_copy = crc_copy_hardware;
        tfd_crc32c_name = CRC_HARDWARE;
    }
#endif
#ifdef CRC_FOLDS
    if (crc_fold_present()) {
        crc_fold_init();
        tfd_crc32c = crc_fold;
        tfd_crc32c_copy = crc_copy_fold;
        tfd_crc32c_name = "avx512";
    }
#endif
}

#endif
