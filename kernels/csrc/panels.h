// How each type of weights lies in its panels, for the code that packs them and that which reads them.
#pragma once

#include "ops.h"

namespace draftmesh {
namespace {

// Calls body with a value of the type that a panel's pairs of inputs are made of.
template <class Body> inline void with_weight_type(DType dtype, Body body) {
    switch (dtype) {
    case DType::float32: return body(float{});
    case DType::float16: return body(f16{});
    case DType::fp8: return body(fp8{});
    case DType::int8: return body(int8_t{});
    default: return body(bf16{});
    }
}

inline int size_of(DType dtype) {
    int size = 0;
    with_weight_type(dtype, [&](auto value) { size = sizeof value; });
    return size;
}

inline int64_t panel_count(const Matrix &m) { return ceil_div(m.outputs, m.width); }

// A plain panel is its weights, by panel_index. An fp8 one starts with its scales, [blocks][width].
inline int64_t scale_bytes(const Matrix &m) {
    return m.dtype == DType::fp8 ? ceil_div(m.inputs, 1 << m.scale_shift) * m.width * sizeof(float) : 0;
}

inline int64_t plain_panel_bytes(const Matrix &m) {
    return scale_bytes(m) + round_up(m.inputs, 2) * m.width * size_of(m.dtype);
}

// bfloat16 in 12 bits. A weight's high byte takes few values, so it is held as an index into the
// panel's table. A pair of inputs with a byte outside the table is an exception, and is also held
// as a plain panel has it. The matrix starts with a Header for each panel.
namespace twelve {

constexpr int TABLE = 16, MASK_PAIRS = 32;

// A panel is its Masks, then its exceptions, then its pairs.
struct Header {
    uint8_t table[TABLE];
    int64_t masks, exceptions, pairs;  // where each starts in the matrix
};

struct Mask {
    uint32_t exceptions;  // a bit for each of MASK_PAIRS pairs
    uint32_t before;      // the panel's exceptions in earlier pairs
};

// A pair is its `2 * width` low bytes, then their indices: the first half of them in the low
// nibbles. This is the place of a plain pair's weight i, such that interleaving bytes restores it.
inline int place(int i, int width) { return i % width / 8 * 16 + i / width * 8 + i % 8; }

// The plain form of the pair, if it is an exception.
inline const bf16 *exception(const Mask *masks, const bf16 *exceptions, uint64_t pair, int width) {
    const Mask &mask = masks[pair / MASK_PAIRS];
    const uint32_t bit = 1u << pair % MASK_PAIRS;
    if (__builtin_expect(!(mask.exceptions & bit), 1)) return nullptr;
    return exceptions + (mask.before + __builtin_popcount(mask.exceptions & (bit - 1))) * 2 * width;
}

}  // namespace twelve

// Grouped integers. A panel is a stream of blocks. A block is its scales, its offsets and its runs.
// A run is its scale factors, its offset factors, `bits` words for each output, and any bytes of a
// codebook's indices. Each of these is an array over the panel's outputs.
namespace grouped {

constexpr int OUTPUTS = 2 * LANES;  // of a panel, on every instruction set
constexpr int QUADS = RUN / 4;      // a quad is four neighbouring codes, a byte each

// A code is split into two bit planes. A plane of w bits fills w words, each with 8 / w quads.
constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1; }

// Six bits are quicker to unpack otherwise. Three words have a quad each in their bytes' low bits. Their
// top bits are chosen so that this, whatever else the shifts bring along, has the fourth quad there.
template <class Word> inline Word fourth_quad(Word a, Word b, Word c) { return a >> 2 ^ b >> 4 ^ c >> 6; }

template <int BITS, class Word, class Read> inline Word quad_of(int quad, Read word) {
    constexpr int LOW = low_bits(BITS), HIGH = BITS - LOW;
    constexpr uint32_t BYTES = 0x01010101;
    if constexpr (BITS == 6) {
        const int first = quad / 4 * 3;
        return (quad % 4 < 3 ? word(first + quad % 4) : fourth_quad(word(first), word(first + 1), word(first + 2))) & BYTES * 63;
    }
    Word codes = word(quad * LOW / 8) >> quad * LOW % 8 & BYTES * ((1 << LOW) - 1);
    if constexpr (HIGH > 0) {
        const Word high = word(LOW + quad * HIGH / 8);
        const int shift = quad * HIGH % 8 - LOW;
        codes |= (shift < 0 ? high << -shift : high >> shift) & BYTES * ((1 << HIGH) - 1) << LOW;
    }
    return codes;
}

// A run has its indices' low bytes, and then their high bits.
inline int index_bytes(const Codebook &book) { return book.words ? RUN / book.span * (8 + book.high_bits) / 8 : 0; }

template <class Read> inline auto index_of(const Codebook &book, int entry, Read byte) {
    if (!book.high_bits) return byte(entry);
    const int bit = entry * book.high_bits;
    return byte(entry) | (byte(RUN / book.span + bit / 8) >> bit % 8 & ((1 << book.high_bits) - 1)) << 8;
}

// `signs` is the run's plane of one bit, and `word` the codebook's word that has the quad.
template <int SPAN, class Word> inline Word looked_up_quad(int quad, Word word, Word signs) {
    return (word >> quad * 4 % SPAN & 0x07070707) | quad_of<1, Word>(quad, [&](int) { return signs; }) << 3;
}

// Calls body.template operator()<bits>().
template <class Body> inline void with_bits(int bits, const Body &body) {
    switch (bits) {
    case 2: return body.template operator()<2>();
    case 3: return body.template operator()<3>();
    case 4: return body.template operator()<4>();
    case 5: return body.template operator()<5>();
    case 6: return body.template operator()<6>();
    default: return body.template operator()<8>();
    }
}

// Each combination costs a kernel, so there are only those that some file format has.
inline bool has_kernel(const Grouping &g) {
    if (g.has_offsets ? g.zero != 0 : g.bits == 6 && g.zero != 32) return false;
    if (g.codebook.words) return g.has_table && g.bits <= 1 && (g.groups == 1 || g.groups == 2) && !g.has_offsets && !g.fp8_factors;
    if (g.has_table) return g.bits == 4 && g.groups == 1 + g.fp8_factors && !g.has_offsets;
    if (g.fp8_factors) return false;
    if (g.bits == 2 || g.bits == 3 || g.bits == 6) return g.groups == 2 && g.has_offsets == (g.bits == 2);
    return (g.bits == 4 || g.bits == 5 || g.bits == 8) && g.groups == 1;
}

// In bytes.
struct Sizes {
    explicit Sizes(const Grouping &g)
        : scales(OUTPUTS * size_of(g.scale_type)), header(scales + g.has_offsets * OUTPUTS * size_of(g.offset_type)),
          factors(g.has_factors * (1 + g.has_offsets) * g.groups * OUTPUTS),
          run(factors + (g.bits * 4 + index_bytes(g.codebook)) * OUTPUTS),
          block(header + g.block / RUN * run), panel(g.columns / g.block * block) {}

    int64_t scales, header, factors, run, block, panel;
};

}  // namespace grouped

}  // namespace
}  // namespace draftmesh
