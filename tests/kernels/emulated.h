// Lets the sources of AVX-VNNI, AVX-512 and AMX run on AVX2. SIMDe provides the intrinsics. Those that
// it lacks or rounds differently are written here, from the pseudo-code in Intel's manual.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace {
namespace emulated {

typedef int32_t Ints __attribute__((vector_size(64)));

template <class Narrow, class Register> __m512i widened(Register from) {
    typedef Narrow Lanes __attribute__((vector_size(sizeof from)));
    return (__m512i) __builtin_convertvector((Lanes)from, Ints);
}

inline __m512 from_halves(__m256i from) {
    const __m256 halves[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(from)), _mm256_cvtph_ps(_mm256_extracti128_si256(from, 1))};
    return __builtin_bit_cast(__m512, halves);
}

inline float without_denormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// "FP32 FMA with DAZ in, FTZ out, and RNE rounding", on bfloat16s. A tiny result is rounded out of
// the denormals' range, since x86 decides what is tiny after rounding to 24 bits.
inline float flushing_fma(uint16_t a, uint16_t b, float sum) {
    const float x = without_denormal(__builtin_bit_cast(float, uint32_t(a) << 16));
    const float y = without_denormal(__builtin_bit_cast(float, uint32_t(b) << 16));
    sum = without_denormal(sum);
    const float result = fmaf(x, y, sum);
    if (!(fabsf(result) <= 0x1p-126f)) return result;
    const float lifted = (double(x) * y + sum) * 0x1p32;
    return fabsf(lifted) < 0x1p-94f ? copysignf(0, result) : result;
}

// SIMDe's adds the even product first, fuses nothing, and keeps denormals.
__attribute__((noinline)) inline __m512 dot_bf16(__m512 sums, __m512bh first, __m512bh second) {
    uint16_t a[32], b[32];
    memcpy(a, &first, 64), memcpy(b, &second, 64);
    for (int i = 0; i < 16; i++) sums[i] = flushing_fma(a[2 * i], b[2 * i], flushing_fma(a[2 * i + 1], b[2 * i + 1], sums[i]));
    return sums;
}

// AMX's registers. As the processor does, these stop at a shape that does not fit.
struct Tiles {
    struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shape;
    char data[8][16][64];

    void require(bool condition) const {
        if (!condition) __builtin_trap();
    }

    void configure(const void *given) {
        *this = {};
        memcpy(&shape, given, 64);
        for (int t = 0; t < 16; t++)
            require(shape.palette == 1 && shape.rows[t] <= (t < 8 ? 16 : 0) && shape.bytes[t] <= 64 && !shape.rows[t] == !shape.bytes[t]);
    }

    void zero(int t) { require(shape.rows[t]), memset(data[t], 0, sizeof data[t]); }

    void load(int t, const void *from, int64_t stride) {
        zero(t);
        for (int r = 0; r < shape.rows[t]; r++) memcpy(data[t][r], (const char *)from + r * stride, shape.bytes[t]);
    }

    void store(int t, void *to, int64_t stride) const {
        require(shape.rows[t]);
        for (int r = 0; r < shape.rows[t]; r++) memcpy((char *)to + r * stride, data[t][r], shape.bytes[t]);
    }

    template <class T> T at(int t, int row, int i) const {
        T value;
        memcpy(&value, data[t][row] + i * sizeof value, sizeof value);
        return value;
    }

    // Sets each element of c to add(itself, its row, its column).
    template <class Sum, class Add> void multiply(int c, int a, int b, Add add) {
        require(shape.rows[c] && shape.rows[c] == shape.rows[a] && shape.bytes[c] == shape.bytes[b] && shape.bytes[a] == 4 * shape.rows[b]);
        for (int m = 0; m < shape.rows[c]; m++)
            for (int n = 0; n < shape.bytes[c] / 4; n++) {
                const Sum sum = add(at<Sum>(c, m, n), m, n);
                memcpy(data[c][m] + 4 * n, &sum, 4);
            }
    }

    void dot_bytes(int c, int a, int b) {
        multiply<int32_t>(c, a, b, [&](int32_t sum, int m, int n) {
            for (int k = 0; k < shape.bytes[a]; k++) sum += at<int8_t>(a, m, k) * at<uint8_t>(b, k / 4, 4 * n + k % 4);
            return sum;
        });
    }

    void dot_bf16(int c, int a, int b) {
        multiply<float>(c, a, b, [&](float sum, int m, int n) {
            float even_and_odd[2] = {};
            for (int k = 0; k < shape.bytes[a] / 2; k++)
                even_and_odd[k % 2] = flushing_fma(at<uint16_t>(a, m, k), at<uint16_t>(b, k / 2, 2 * n + k % 2), even_and_odd[k % 2]);
            return without_denormal(sum + without_denormal(even_and_odd[0] + even_and_odd[1]));
        });
    }
};

[[maybe_unused]] thread_local Tiles tiles;

// Inlined in every unrolled tile, these take minutes to compile.
__attribute__((noinline)) inline __m512i dot_bytes(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpbusd_epi32(sum, a, b); }
__attribute__((noinline)) inline __m256i dot_bytes(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpbusd_epi32(sum, a, b); }
__attribute__((noinline)) inline __m512i dot_shorts(__m512i sum, __m512i a, __m512i b) { return simde_mm512_dpwssd_epi32(sum, a, b); }
__attribute__((noinline)) inline __m256i dot_shorts(__m256i sum, __m256i a, __m256i b) { return simde_mm256_dpwssd_epi32(sum, a, b); }

}  // namespace emulated
}  // namespace

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_madd_epi16
#undef _mm512_dpbf16_ps
#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _mm512_cvtepi8_epi32 emulated::widened<int8_t>
#define _mm512_cvtepu8_epi32 emulated::widened<uint8_t>
#define _mm512_cvtepu16_epi32 emulated::widened<uint16_t>
#define _mm512_cvtph_ps emulated::from_halves
#define _mm512_madd_epi16 simde_mm512_madd_epi16  // its alias has too many arguments
#define _mm512_dpbf16_ps emulated::dot_bf16
#define _mm512_dpbusd_epi32 emulated::dot_bytes
#define _mm512_dpwssd_epi32 emulated::dot_shorts
#define _mm256_dpbusd_avx_epi32 emulated::dot_bytes
#define _mm256_dpwssd_avx_epi32 emulated::dot_shorts
#define _tile_loadconfig emulated::tiles.configure
#define _tile_release() void(emulated::tiles = {})
#define _tile_loadd emulated::tiles.load
#define _tile_stored emulated::tiles.store
#define _tile_zero emulated::tiles.zero
#define _tile_dpbsud emulated::tiles.dot_bytes
#define _tile_dpbf16ps emulated::tiles.dot_bf16

// The kernels' `asm volatile(...)` only steers the compiler, and may name a register of 512 bits.
#define volatile(...) ("")

// Only now, so that SIMDe does not take them for real.
#if defined(EMULATE_avx_vnni)
#define __AVXVNNI__ 1
#else
#define __AVX512F__ 1
#endif
#if defined(EMULATE_avx512_vnni) || defined(EMULATE_avx512_bf16) || defined(EMULATE_amx)
#define __AVX512VNNI__ 1
#endif
#if defined(EMULATE_avx512_bf16) || defined(EMULATE_amx)
#define __AVX512BF16__ 1
#endif
#if defined(EMULATE_amx)
#define __AMX_BF16__ 1
#endif
