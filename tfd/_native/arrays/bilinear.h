/* Antialiased bilinear resizing of RGB with AVX2, in the arithmetic of cykooz.resizer, to the same pixels. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>

/* For each of `count` results: its first source pixel, and `taps` weights, in units of 2^-bits. */
typedef struct { size_t taps, *first; int16_t *weights; int bits; } Filter;

__attribute__((target("avx2"))) static int filter_init(Filter *f, double start, double end, size_t side, size_t count) {
    const double scale = (end - start) / count, reach = scale > 1 ? scale : 1, slope = 1 / reach;
    const size_t taps = f->taps = 2 * (size_t)ceil(reach);
    if (!(f->first = calloc(count + 1, sizeof(size_t) + taps * (sizeof(double) + sizeof(int16_t))))) return 0;
    double *exact = (double *)(f->first + count), *w = exact, most = 0;
    for (size_t at = 0; at < count; at++, w += taps) {
        double centre = start + (at + 0.5) * scale - 0.5, sum = 0;
        size_t first = f->first[at] = centre < reach ? 0 : (size_t)(centre - reach) + 1;
        for (size_t k = 0; k < taps && first + k < side; k++) {
            double distance = fabs((first + k - centre) * slope);
            sum += w[k] = distance < 1 ? 1 - distance : 0;
        }
        for (size_t k = 0; k < taps && sum; k++) most = (w[k] /= sum) > most ? w[k] : most;
    }
    for (f->bits = 14; f->bits < 21 && most * (2 << f->bits) < 32767.5;) f->bits++;
    f->weights = (int16_t *)w;
    for (size_t k = 0; k < count * taps; k++) f->weights[k] = (int16_t)(exact[k] * (1 << f->bits) + 0.5);
    return 1;
}

#define AVX2_INLINE __attribute__((target("avx2"), always_inline)) static inline
#define V(name) _mm256_##name
#define LANES(p, q) V(set_m128i)(_mm_loadu_si128((void *)(q)), _mm_loadu_si128((void *)(p)))
#define WEIGH(sum, pairs, w) sum = V(add_epi32)(sum, V(madd_epi16)(pairs, V(set1_epi32)(load32((uint8_t *)(w)))))
#define NARROW(a, b, bits) V(packs_epi32)(V(srav_epi32)(a, V(set1_epi32)(bits)), V(srav_epi32)(b, V(set1_epi32)(bits)))

/* Makes row `y`, of `n` bytes, 32 at a time. The last 32 overlap those before. */
AVX2_INLINE void blend_rows(Filter f, size_t y, const uint8_t *p, size_t stride, size_t n, uint8_t *to) {
    const __m256i zero = V(setzero_si256)(), half = V(set1_epi32)(1 << (f.bits - 1));
    const int16_t *w = f.weights + y * f.taps;
    size_t taps = f.taps;
    while (taps && !w[taps - 1]) taps--; /* Only rows inside the image have weight. */
    p += f.first[y] * stride;
    for (size_t next = 0; next < n; next += 32) {
        size_t at = next + 32 > n ? n - 32 : next;
        __m256i a = half, b = half, c = half, d = half;
        for (size_t k = 0; k < taps; k += 2) {
            __m256i upper = V(loadu_si256)((void *)(p + k * stride + at));
            __m256i lower = V(loadu_si256)((void *)(p + (k + (k + 1 < taps)) * stride + at));
            __m256i left = V(unpacklo_epi8)(upper, lower), right = V(unpackhi_epi8)(upper, lower);
            WEIGH(a, V(unpacklo_epi8)(left, zero), w + k), WEIGH(b, V(unpackhi_epi8)(left, zero), w + k);
            WEIGH(c, V(unpacklo_epi8)(right, zero), w + k), WEIGH(d, V(unpackhi_epi8)(right, zero), w + k);
        }
        V(storeu_si256)((void *)(to + at), V(packus_epi16)(NARROW(a, b, f.bits), NARROW(c, d, f.bits)));
    }
}

/* Resizes four rows at once. It reads past their ends, with no weight, and writes one byte past. */
AVX2_INLINE void blend_columns(Filter f, size_t taps, size_t columns, uint8_t *p, size_t pitch, uint8_t *to) {
    const __m256i pairs = V(broadcastsi128_si256)(_mm_setr_epi16(-256, -253, -255, -252, -254, -251, -1, -1));
    for (size_t x = 0; x < columns; x++, to += 3) {
        __m256i a = V(set1_epi32)(1 << (f.bits - 1)), b = a;
        const uint8_t *q = p + 3 * f.first[x];
        for (size_t k = 0; k < taps; k += 2, q += 6, f.weights += 2) {
            WEIGH(a, V(shuffle_epi8)(LANES(q, q + 2 * pitch), pairs), f.weights);
            WEIGH(b, V(shuffle_epi8)(LANES(q + pitch, q + 3 * pitch), pairs), f.weights);
        }
        a = NARROW(a, b, f.bits), a = V(packus_epi16)(a, a);
        uint64_t upper = V(extract_epi64)(a, 0), lower = V(extract_epi64)(a, 2);
        store32(to, upper), store32(to + pitch, upper >> 32);
        store32(to + 2 * pitch, lower), store32(to + 3 * pitch, lower >> 32);
    }
}

__attribute__((target("avx2"))) static int bilinear_avx2(const uint8_t *p, size_t stride, size_t height, size_t width,
                                                         const double *box, uint8_t *to, size_t rows, size_t columns) {
    Filter down = {0}, across = {0};
    int ok = filter_init(&down, box[1], box[3], height, rows) && filter_init(&across, box[0], box[2], width, columns);
    const size_t pitch = 3 * (width > columns ? width : columns) + 3 * across.taps + 16;
    uint8_t *tall = ok ? calloc(8, pitch) : NULL;
    for (size_t y = 0; (ok = tall != NULL) && y < rows; y += 4) {
        size_t count = rows - y < 4 ? rows - y : 4;
        for (size_t k = 0; k < count; k++) blend_rows(down, y + k, p, stride, 3 * width, tall + k * pitch);
        if (across.taps == 2) blend_columns(across, 2, columns, tall, pitch, tall + 4 * pitch); /* Unrolled. */
        else if (across.taps == 4) blend_columns(across, 4, columns, tall, pitch, tall + 4 * pitch);
        else blend_columns(across, across.taps, columns, tall, pitch, tall + 4 * pitch);
        for (size_t k = 0; k < count; k++) memcpy(to + (y + k) * 3 * columns, tall + (4 + k) * pitch, 3 * columns);
    }
    free(tall), free(down.first), free(across.first);
    return ok;
}

#define bilinear(p, stride, height, width, ...) \
    (3 * (width) >= 32 && __builtin_cpu_supports("avx2") && bilinear_avx2(p, stride, height, width, __VA_ARGS__))
#else
#define bilinear(...) 0
#endif
