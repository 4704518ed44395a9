/* CRC-32C by carry-less multiplication, 64 bytes at a time (AVX-512 with VPCLMULQDQ). Part of crc32c.h.
 *
 * A CRC is a remainder, so 16 bytes can be replaced by their product with the remainder of x^d, added d
 * bits further on. That folds a whole message into its last 16 bytes, which the CRC instruction finishes. */
#ifndef TFD_CRC32C_FOLD_H
#define TFD_CRC32C_FOLD_H

#include <immintrin.h>

#define FOLD_TARGET __attribute__((target("sse4.2,avx512f,avx512bw,vpclmulqdq")))
#define FOLD_INLINE FOLD_TARGET __attribute__((always_inline)) static inline

/* Below 256 bytes, the wait for the first wide load costs more than folding saves. */
enum { FOLD_SHORTEST = 256, FOLD_AHEAD = 4096 };

/* For each 16 bytes of a vector, the factors of its two halves. */
static uint64_t fold_by_one[8], fold_by_four[8], fold_to_end[8];

static int crc_fold_present(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("vpclmulqdq");
}

static uint64_t crc_power_of_x(int exponent) {
    uint32_t c = 0x80000000u;
    while (exponent--) c = crc_times_x(c);
    return c;
}

static void fold_factors(uint64_t *pair, int bytes) {
    pair[0] = crc_power_of_x(8 * bytes + 31);
    pair[1] = crc_power_of_x(8 * bytes - 33);
}

static void crc_fold_init(void) {
    for (int lane = 0; lane < 4; lane++) {
        fold_factors(fold_by_one + 2 * lane, 64);
        fold_factors(fold_by_four + 2 * lane, 256);
        if (lane < 3) fold_factors(fold_to_end + 2 * lane, 48 - 16 * lane);
    }
}

FOLD_INLINE __m512i fold_onto(__m512i from, __m512i factors, __m512i onto) {
    __m512i low = _mm512_clmulepi64_epi128(from, factors, 0x00);
    return _mm512_ternarylogic_epi64(low, _mm512_clmulepi64_epi128(from, factors, 0x11), onto, 0x96);
}

/* Loads once, so that what is stored is what is checksummed. */
FOLD_INLINE __m512i fold_take(int copies, uint8_t *out, const uint8_t *p, size_t at) {
    __m512i bytes = _mm512_loadu_si512(p + at);
    if (copies) {
        __asm__("" : "+v"(bytes));
        _mm512_storeu_si512(out + at, bytes);
    }
    return bytes;
}

/* Needs more than 64 bytes. Zeros before a message leave its remainder as it is, so the first vector
 * is filled up at the front, and no loop over a tail is needed. Masked bytes are neither read nor written. */
FOLD_INLINE uint32_t fold_all(int copies, uint32_t crc, uint8_t *out, const uint8_t *p, size_t n) {
    const unsigned pad = -n & 63;
    const __mmask64 real = ~0ull << pad;
    const __m512i one = _mm512_loadu_si512(fold_by_one);
    __m512i a = _mm512_maskz_loadu_epi8(real, (const void *)((uintptr_t)p - pad));
    if (copies) {
        __asm__("" : "+v"(a));
        _mm512_mask_storeu_epi8((void *)((uintptr_t)out - pad), real, a);
    }
    /* The starting value is added to the first four bytes, which may reach into the second vector. */
    const __m512i start = _mm512_rolv_epi32(_mm512_set1_epi32((int)~crc), _mm512_set1_epi32(8 * (int)pad));
    size_t at = 64 - pad;
    a = _mm512_xor_si512(a, _mm512_maskz_mov_epi8(15ull << pad, start));
    const __m512i rest = _mm512_maskz_mov_epi8(15ull >> 1 >> (63 - pad), start);
    a = fold_onto(a, one, _mm512_xor_si512(fold_take(copies, out, p, at), rest));
    at += 64;
    if (n - at >= 448) {
        const __m512i four = _mm512_loadu_si512(fold_by_four);
        __m512i b = fold_take(copies, out, p, at), c = fold_take(copies, out, p, at + 64);
        __m512i d = fold_take(copies, out, p, at + 128);
        for (at += 192; n - at >= 256; at += 256) {
            /* The CPU's own prefetcher stops at each page's end. */
            if (n - at >= FOLD_AHEAD + 256)
                for (size_t line = 0; line < 256; line += 64) __builtin_prefetch(p + at + FOLD_AHEAD + line, 0, 2);
            a = fold_onto(a, four, fold_take(copies, out, p, at));
            b = fold_onto(b, four, fold_take(copies, out, p, at + 64));
            c = fold_onto(c, four, fold_take(copies, out, p, at + 128));
            d = fold_onto(d, four, fold_take(copies, out, p, at + 192));
        }
        a = fold_onto(fold_onto(fold_onto(a, one, b), one, c), one, d);
    }
    for (; at < n; at += 64) a = fold_onto(a, one, fold_take(copies, out, p, at));
    a = fold_onto(a, _mm512_loadu_si512(fold_to_end), _mm512_maskz_mov_epi64(0xc0, a));
    __m256i half = _mm256_xor_si256(_mm512_castsi512_si256(a), _mm512_extracti64x4_epi64(a, 1));
    __m128i last = _mm_xor_si128(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    return ~(uint32_t)CRC_STEP8(CRC_STEP8(0, (uint64_t)_mm_cvtsi128_si64(last)), (uint64_t)_mm_extract_epi64(last, 1));
}

FOLD_TARGET static uint32_t crc_fold(uint32_t crc, const uint8_t *p, size_t n) {
    return n < FOLD_SHORTEST ? crc_in_one_stream(~crc, p, n) : fold_all(0, crc, NULL, p, n);
}

FOLD_TARGET static uint32_t crc_copy_fold(uint32_t crc, uint8_t *out, const uint8_t *p, size_t n) {
    return n < FOLD_SHORTEST ? crc_copy_plain(crc, out, p, n) : fold_all(1, crc, out, p, n);
}

#endif
