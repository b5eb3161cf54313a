// Instructions on a register's bytes.
#pragma once

#include "vec.h"

namespace draftmesh {
namespace {

// Sixteen bytes, as `look_up` wants them.
INLINE Words read_table(const uint8_t *table) {
#if defined(__AVX512F__)
    return (Words)_mm512_broadcast_i32x4(read<__m128i>(table));
#elif defined(__AVX2__)
    return (Words)_mm256_broadcastsi128_si256(read<__m128i>(table));
#else
    return read<Words>(table);
#endif
}

// Each byte of `indices` is under 16.
INLINE Words look_up(Words table, Words indices) {
#if defined(__AVX512F__)
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes found = {};
    for (int i = 0; i < 16; i++) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
    return (Words)found;
#endif
}

#if defined(__AVX2__)
// Half a register of bytes, as a whole one of nibbles: first the low ones.
INLINE Words read_nibbles(const void *from) {
#if defined(__AVX512F__)
    const Words twice = (Words)_mm512_broadcast_i64x4(read<__m256i>(from));
    return twice >> Words{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} & 0x0f0f0f0f;
#else
    return read_table(static_cast<const uint8_t *>(from)) >> Words{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f;
#endif
}

// Joins low and high bytes: the first eight of each sixteen, or for `half` 1 the last eight.
INLINE Words interleave_bytes(Words low, Words high, int half) {
#if defined(__AVX512F__)
    return (Words)(half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high) : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#else
    return (Words)(half ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high) : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
#endif
}
#endif

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
typedef int16_t Shorts __attribute__((vector_size(WIDTH * 4)));

// As many as a 16-bit sum holds. Codes of 8 bits go a nibble at a time.
constexpr int quads_at_once(int bits) { return bits == 6 ? 2 : bits == 5 ? 4 : 8; }

// The products of each lane's codes under `mask`, shifted down by `shift`, times 2^shift.
template <int COUNT> INLINE Ints dot_in_16_bits(const Words *w, const int8_t *x, int shift, uint32_t mask) {
    Shorts sum = {};
    UNROLLED for (int i = 0; i < COUNT; i++) {
        const Words codes = w[i] >> shift & mask, inputs = Words{} + read<uint32_t>(x + 4 * i);
#if defined(__AVX512F__)
        sum += (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#else
        sum += (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#endif
        asm("" : "+v"(sum));  // or GCC regroups the sum, and spills its terms
    }
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1 << shift));
#else
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1 << shift));
#endif
}
#else
constexpr int quads_at_once(int) { return 1; }
#endif

// Arm multiplies signed bytes alone, so its sums take each code as this much less.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int CODE_BIAS = 128;
#else
constexpr int CODE_BIAS = 0;
#endif

// Adds to each lane the exact products of its 4 * COUNT unsigned codes with as many inputs.
template <int BITS, int COUNT> INLINE Ints dot_quads(const Words *w, const int8_t *x, Ints sum) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)*w, _mm512_set1_epi32(read<int32_t>(x)));
#elif defined(__AVX2__)
    if constexpr (BITS < 8) return sum + dot_in_16_bits<COUNT>(w, x, 0, ~0u);
    else return sum + dot_in_16_bits<COUNT>(w, x, 0, 0x0f0f0f0f) + dot_in_16_bits<COUNT>(w, x, 4, 0x0f0f0f0f);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)(*w ^ 0x80808080), (int8x16_t)vdupq_n_s32(read<int32_t>(x)));
#else
    UNROLLED for (int i = 0; i < 4; i++) sum += (Ints)(*w >> 8 * i & 255) * int32_t(x[i]);
    return sum;
#endif
}

}  // namespace
}  // namespace draftmesh
