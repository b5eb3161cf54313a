// The thin vector type: 16 floats in one, two or four registers. Only this file, bytes.h, flushing.h, amx.h and
// the codebooks' gather know the instructions. The build turns contraction off, so nothing fuses unless it says `fma`.
#pragma once

#include "ops.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLLED _Pragma("GCC unroll 16")

namespace draftmesh {
namespace {

// A tile's sums, TILE_ROWS x PANEL_VECS vectors, must fit in the registers.
#if defined(__AVX512F__)
constexpr int WIDTH = 16, TILE_ROWS = 12, PANEL_VECS = 2;
#elif defined(__AVX2__)
constexpr int WIDTH = 8, TILE_ROWS = 6, PANEL_VECS = 1;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, TILE_ROWS = 6, PANEL_VECS = 1;
#else
constexpr int WIDTH = 4, TILE_ROWS = 2, PANEL_VECS = 1;
#endif
constexpr int PARTS = LANES / WIDTH;

typedef float Floats __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t Words __attribute__((vector_size(WIDTH * 4)));
typedef int32_t Ints __attribute__((vector_size(WIDTH * 4)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH * 2)));
typedef uint8_t Octets __attribute__((vector_size(WIDTH)));

template <class Register> INLINE Register read(const void *from) {
    Register r;
    memcpy(&r, from, sizeof r);
    return r;
}

// The same pointer, but the compiler forgets what it has read through it.
template <class T> INLINE T *afresh(T *pointer) {
    asm volatile("" : "+r"(pointer));
    return pointer;
}

// Into the second cache.
INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, 2); }

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool HAS_FMA = true;
#else
constexpr bool HAS_FMA = false;

typedef double Doubles __attribute__((vector_size(16)));
typedef int64_t Longs __attribute__((vector_size(16)));

// a + b, cut short and with its last bit set if that lost anything. It rounds to a float as the exact sum would.
INLINE Doubles sum_rounded_to_odd(Doubles a, Doubles b) {
    const Doubles sum = a + b, of_b = sum - a, error = (a - (sum - of_b)) + (b - of_b);
    const Longs above = error < 0, inexact = above | (error > 0), too_large = (above ^ (sum < 0)) & inexact;
    return (Doubles)(((Longs)sum + too_large) | (inexact & 1));
}

// Products of floats are exact as doubles.
__attribute__((noinline, const)) Floats software_fma(Floats a, Floats b, Floats c) {
    typedef double Wide __attribute__((vector_size(32)));
    const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
    const Wide addend = __builtin_convertvector(c, Wide);
    const Doubles low = sum_rounded_to_odd(Doubles{product[0], product[1]}, Doubles{addend[0], addend[1]});
    const Doubles high = sum_rounded_to_odd(Doubles{product[2], product[3]}, Doubles{addend[2], addend[3]});
    return __builtin_convertvector(Wide{low[0], low[1], high[0], high[1]}, Floats);
}
#endif

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return software_fma(a, b, c);
#endif
}

// Each lane gets the next two bytes, or the next one. GCC's own conversions go through memory, or lane by lane.
INLINE Words read_halves(const void *from) {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#elif defined(__aarch64__)
    return (Words)vmovl_u16(read<uint16x4_t>(from));
#else
    return __builtin_convertvector(read<Halves>(from), Words);
#endif
}

INLINE Words read_octets(const void *from) {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepu8_epi32(read<__m128i>(from));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#elif defined(__aarch64__)
    return (Words)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(read<uint32_t>(from)))));
#else
    return __builtin_convertvector(read<Octets>(from), Words);
#endif
}

INLINE Words upper_halves(Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // The mask stays in memory. GCC would give it a register, and spill a tall tile's sums.
    static constexpr Words MASK = Words{} + 0xffff0000u;
    asm("vpand %2, %1, %0" : "=x"(x) : "x"(x), "m"(MASK));
    return x;
#else
    return x & 0xffff0000u;
#endif
}

// Of each lane's lowest byte; see widen(fp8).
INLINE Floats widen_fp8(Words bits) {
    const Ints size = (Ints)(bits & 0x7f);
    const Floats small = __builtin_convertvector(size, Floats) * 0x1p-9f;
    const Floats value = size < 8 ? small : (Floats)((size << 20) + (120 << 23));
    return (Floats)((Words)value | (bits & 0x80) << 24);
}

INLINE Floats read_widened(const float *from) { return read<Floats>(from); }
INLINE Floats read_widened(const bf16 *from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // One shuffle, where widening and shifting would take two of the multiplier's ports.
    const __m256i to_upper_halves = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), to_upper_halves);
#else
    return (Floats)(read_halves(from) << 16);
#endif
}

INLINE Floats read_widened(const f16 *from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
    return (Floats)vcvt_f32_f16(read<float16x4_t>(from));
#else
    return Floats{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
}

INLINE Floats read_widened(const int8_t *from) {
#if defined(__AVX512F__)
    const Ints values = (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(__AVX2__)
    const Ints values = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#elif defined(__aarch64__)
    const Ints values = (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(read<uint32_t>(from)))));
#else
    const Ints values = (Ints)(read_octets(from) << 24) >> 24;
#endif
    return __builtin_convertvector(values, Floats);
}

INLINE Floats read_widened(const fp8 *from) { return widen_fp8(read_octets(from)); }

#if defined(__AVX512BF16__)
// sum + a.second * b.second + a.first * b.first, on lanes that hold two bf16 each.
INLINE Floats dot_pairs(Words a, Words b, Floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

// The same, for each lane's two weights of `w` and the two inputs at `x`.
INLINE Ints dot_pairs(const int8_t *w, const int16_t *x, Ints sum) {
#if defined(__AVX2__)
    const Words inputs = Words{} + read<uint32_t>(x);
#endif
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, _mm512_cvtepi8_epi16(read<__m256i>(w)), (__m512i)inputs);
#elif defined(__AVX512F__)
    return sum + (Ints)_mm512_madd_epi16(_mm512_cvtepi8_epi16(read<__m256i>(w)), (__m512i)inputs);
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, _mm256_cvtepi8_epi16(read<__m128i>(w)), (__m256i)inputs);
#elif defined(__AVX2__)
    return sum + (Ints)_mm256_madd_epi16(_mm256_cvtepi8_epi16(read<__m128i>(w)), (__m256i)inputs);
#else
    const Words both = read_halves(w);
    return sum + ((Ints)(both << 24) >> 24) * int32_t(x[0]) + ((Ints)(both << 16) >> 24) * int32_t(x[1]);
#endif
}

struct Vec {
    Floats part[PARTS];
};

// Builds a vector from make(i) for each register i.
template <class Make> INLINE Vec each(Make make) {
    Vec v;
    UNROLLED for (int i = 0; i < PARTS; i++) v.part[i] = make(i);
    return v;
}

INLINE Floats repeat(float x) { return x - Floats{}; }
INLINE Vec splat(float x) { return each([&](int) { return repeat(x); }); }
INLINE Vec operator+(Vec a, Vec b) { return each([&](int i) { return a.part[i] + b.part[i]; }); }
INLINE Vec operator-(Vec a, Vec b) { return each([&](int i) { return a.part[i] - b.part[i]; }); }
INLINE Vec operator*(Vec a, Vec b) { return each([&](int i) { return a.part[i] * b.part[i]; }); }
INLINE Vec operator/(Vec a, Vec b) { return each([&](int i) { return a.part[i] / b.part[i]; }); }

INLINE Vec fma(Vec a, Vec b, Vec c) {
    return each([&](int i) { return fma(a.part[i], b.part[i], c.part[i]); });
}

INLINE float fma(float a, float b, float c) { return fma(repeat(a), repeat(b), repeat(c))[0]; }

// x, if either is NaN. GCC makes a comparison and a blend of the plain forms.
INLINE Floats at_least(Floats bound, Floats x) {
#if defined(__AVX512F__)
    return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
    return _mm256_max_ps(bound, x);
#else
    return bound > x ? bound : x;
#endif
}

INLINE Floats at_most(Floats bound, Floats x) {
#if defined(__AVX512F__)
    return _mm512_min_ps(bound, x);
#elif defined(__AVX2__)
    return _mm256_min_ps(bound, x);
#else
    return bound < x ? bound : x;
#endif
}

// b, if either is NaN.
INLINE Vec max(Vec a, Vec b) { return each([&](int i) { return at_least(a.part[i], b.part[i]); }); }

template <class T> INLINE Vec load(const T *from) {
    return each([&](int i) { return read_widened(from + i * WIDTH); });
}

INLINE void store(float *to, Vec v) {
    UNROLLED for (int i = 0; i < PARTS; i++) memcpy(to + i * WIDTH, &v.part[i], sizeof(Floats));
}

// As above, where only `count` elements may exist. The missing lanes read as zero.
template <class T> INLINE Vec load(const T *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    T padded[LANES] = {};
    memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

INLINE void store(float *to, Vec v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, v);
    float padded[LANES];
    store(padded, v);
    memcpy(to, padded, count * sizeof(float));
}

// Lane j gets lane j ^ HALF.
template <int HALF, class Register> INLINE Register swapped(Register r) {
    Register other;
    UNROLLED for (int j = 0; j < WIDTH; j++) other[j] = r[j ^ HALF];
    return other;
}

// Combines lane j with lane j + WIDTH / 2, then with j + WIDTH / 4, and so on. Returns the first lane.
template <int HALF = WIDTH / 2, class Register, class Combine> INLINE auto across(Register r, Combine combine) {
    if constexpr (HALF == 0) return +r[0];
    else return across<HALF / 2>(combine(r, swapped<HALF>(r)), combine);
}

template <class Combine> INLINE float fold(Vec v, Combine combine) {
    UNROLLED for (int half = PARTS / 2; half; half /= 2)
        UNROLLED for (int i = 0; i < half; i++) v.part[i] = combine(v.part[i], v.part[i + half]);
    return across(v.part[0], combine);
}

INLINE float greatest(Vec v) { return fold(v, [](Floats a, Floats b) { return at_least(a, b); }); }
INLINE float total(Vec v) { return fold(v, [](Floats a, Floats b) { return a + b; }); }

constexpr float ROUNDER = 0x1.8p23f, MASKED = -__builtin_inff();

// e^x to about one ulp; exactly 0 below -64, which keeps denormals out of the sums that follow.
// The registers advance together, since each step waits for the one before.
template <int COUNT> INLINE void exp_in_place(Floats (&x)[COUNT]) {
    const Floats low = repeat(-64.f), high = repeat(88.f), rounder = repeat(ROUNDER);
    Floats shifted[COUNT], r[COUNT], sum[COUNT];
    UNROLLED for (int i = 0; i < COUNT; i++) {
        const Floats clamped = at_most(high, at_least(low, x[i]));
        shifted[i] = fma(clamped, repeat(1.44269504f), rounder);
        const Floats n = shifted[i] - rounder;
        r[i] = fma(n, repeat(-1.42860677e-6f), fma(n, repeat(-0.693145752f), clamped));
        sum[i] = repeat(1.f / 5040);
    }
    constexpr float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f};
    UNROLLED for (int k = 0; k < 7; k++)
        UNROLLED for (int i = 0; i < COUNT; i++) {
            sum[i] = fma(sum[i], r[i], repeat(taylor[k]));
#if defined(__AVX2__)
            asm volatile("" : "+v"(sum[i]));  // or GCC finishes one register before it starts the next
#endif
        }
    UNROLLED for (int i = 0; i < COUNT; i++) {
        const Floats two_to_n = (Floats)(((Words)shifted[i] + 127) << 23);
        x[i] = x[i] < low ? Floats{} : sum[i] * two_to_n;
    }
}

INLINE Floats exp(Floats x) {
    Floats one[] = {x};
    exp_in_place(one);
    return one[0];
}

INLINE Vec exp(Vec x) {
    exp_in_place(x.part);
    return x;
}

}  // namespace
}  // namespace draftmesh
