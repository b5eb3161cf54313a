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

#if defined(__AVX512F__)
// Half a register of bytes, as a whole one of nibbles: first the low ones.
INLINE Words read_nibbles(const void *from) {
    const Words twice = (Words)_mm512_broadcast_i64x4(read<__m256i>(from));
    return twice >> Words{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} & 0x0f0f0f0f;
}

// Joins low and high bytes: the first eight of each sixteen, or for `half` 1 the last eight.
INLINE Words interleave_bytes(Words low, Words high, int half) {
    return (Words)(half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high) : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}
#endif

// A run of int8 values, one in each lane.
INLINE void store_bytes(int8_t *to, const Ints (&values)[RUN / WIDTH]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                             _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
    const __m256i bytes = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    memcpy(to, &bytes, RUN);
#else
    UNROLLED for (int i = 0; i < RUN / WIDTH; i++) {
        const Octets bytes = __builtin_convertvector(values[i], Octets);
        memcpy(to + i * WIDTH, &bytes, WIDTH);
    }
#endif
}

// A Dot adds to each lane of a count the exact products of four codes with four inputs, for up to
// `quads_at_once` such quads. Where it takes signed bytes, a code is `code_bias` less than it stands for.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// Products are summed in 16 bits, which hold only two of them with codes of 8 bits, and then only as signed ones.
constexpr int code_bias(int bits) { return bits == 8 ? 128 : 0; }
constexpr int quads_at_once(int bits) { return bits == 8 ? 1 : bits > 4 ? 4 : 8; }
// Four quads of 6-bit codes overflow them, but not once the zero point's share is taken off. So each
// 16-bit sum starts from that, and may wrap on its way.
constexpr bool starts_in_halves(int bits) { return bits == 6; }

template <int BITS> struct Dot {
    typedef uint16_t Shorts __attribute__((vector_size(WIDTH * 4)));

    static INLINE Dot from(Ints start) { return starts_in_halves(BITS) ? Dot{Ints{}, (Shorts)start} : Dot{start}; }

    // The instruction's first operand is unsigned, so a signed code gives its sign to the input.
    INLINE void add(Words codes, Words inputs) {
#if defined(__AVX512F__)
        __m512i w = (__m512i)codes, x = (__m512i)inputs;
        if constexpr (code_bias(BITS)) x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x), w = _mm512_abs_epi8(w);
        Shorts next = sum + (Shorts)_mm512_maddubs_epi16(w, x);
#else
        __m256i w = (__m256i)codes, x = (__m256i)inputs;
        if constexpr (code_bias(BITS)) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
        Shorts next = sum + (Shorts)_mm256_maddubs_epi16(w, x);
#endif
        asm volatile("" : "+v"(next));  // or GCC reorders the sums, and spills their terms
        sum = next;
    }

    INLINE Ints total() const {
#if defined(__AVX512F__)
        Ints all = count + (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
#else
        Ints all = count + (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#endif
        if constexpr (quads_at_once(BITS) == 1) asm volatile("" : "+v"(all));  // the same
        return all;
    }

    Ints count;
    Shorts sum = {};
};
#else
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int code_bias(int bits) { return bits == 8 ? 128 : 0; }
#else
constexpr int code_bias(int) { return 0; }
#endif
constexpr int quads_at_once(int) { return RUN / 4; }
constexpr bool starts_in_halves(int) { return false; }

template <int BITS> struct Dot {
    static INLINE Dot from(Ints start) { return {start}; }

    INLINE void add(Words codes, Words inputs) {
#if defined(__AVX512VNNI__)
        count = (Ints)_mm512_dpbusd_epi32((__m512i)count, (__m512i)codes, (__m512i)inputs);
#elif defined(__AVXVNNI__)
        count = (Ints)_mm256_dpbusd_avx_epi32((__m256i)count, (__m256i)codes, (__m256i)inputs);
#elif defined(__ARM_FEATURE_DOTPROD)
        count = (Ints)vdotq_s32((int32x4_t)count, (int8x16_t)codes, (int8x16_t)inputs);
#else
        UNROLLED for (int i = 0; i < 4; i++) count += (Ints)(codes >> 8 * i & 255) * int8_t(inputs[0] >> 8 * i);
#endif
    }

    INLINE Ints total() const { return count; }

    Ints count;
};
#endif

// Codes of BITS bits, a byte each, as a Dot takes them.
template <int BITS> INLINE Words biased(Words codes) { return codes ^ code_bias(BITS) * 0x01010101u; }

}  // namespace
}  // namespace draftmesh
