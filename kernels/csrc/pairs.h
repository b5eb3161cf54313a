// Readers of a panel, a pair of inputs at a time. `with_pair` hands one to `use`, laid out as in a plain panel.
// What else a panel has lies from `start` to `pairs`.
#pragma once

#include "bytes.h"
#include "panels.h"
#include "tile.h"

namespace draftmesh {
namespace {

template <class W> struct Pairs {
    static constexpr int PAIR_BYTES = 2 * PANEL_WIDTH * sizeof(W);

    Pairs(const Matrix &m, int64_t panel) : pairs(m.data + panel * plain_panel_bytes(m)) {}

    const void *start() const { return pairs; }

    template <class Use> INLINE void with_pair(int64_t pair, const Use &use) const {
        use(reinterpret_cast<const W *>(pairs + pair * PAIR_BYTES));
    }

    const char *pairs;
};

template <> struct Pairs<fp8> {
    static constexpr int PAIR_BYTES = 2 * PANEL_WIDTH;

    Pairs(const Matrix &m, int64_t panel)
        : scales(reinterpret_cast<const float *>(m.data + panel * plain_panel_bytes(m))),
          pairs(reinterpret_cast<const char *>(scales) + scale_bytes(m)), shift(m.scale_shift - 1) {}

    const void *start() const { return scales; }

    template <class Use> INLINE void with_pair(int64_t pair, const Use &use) const {
        alignas(64) float wide[2 * PANEL_WIDTH];
        const fp8 *weights = reinterpret_cast<const fp8 *>(pairs + pair * PAIR_BYTES);
        UNROLLED for (int n = 0; n < PANEL_WIDTH; n += LANES) {
            const Vec scale = load(scales + (pair >> shift) * PANEL_WIDTH + n);
            UNROLLED for (int half = 0; half < 2; half++)
                store(wide + half * PANEL_WIDTH + n, inputs_of(weights, half, n, PANEL_WIDTH) * scale);
        }
        use(wide);
    }

    const float *scales;
    const char *pairs;
    int shift;
};

// With AVX2, unpacking costs more than it saves from five rows on. AMX would have to widen the
// weights through memory, and Arm has not been measured.
#if defined(__AVX512F__) && !defined(__AMX_BF16__)
constexpr bool READS_12_BITS = true;

struct PairsIn12Bits {
    static constexpr int PAIR_BYTES = 3 * PANEL_WIDTH;

    PairsIn12Bits(const Matrix &m, int64_t panel) {
        const twelve::Header &header = reinterpret_cast<const twelve::Header *>(m.data)[panel];
        table = read_table(header.table);
        masks = reinterpret_cast<const twelve::Mask *>(m.data + header.masks);
        exceptions = reinterpret_cast<const bf16 *>(m.data + header.exceptions);
        pairs = m.data + header.pairs;
    }

    const void *start() const { return masks; }

    template <class Use> INLINE void with_pair(int64_t pair, const Use &use) const {
        const char *packed = pairs + pair * PAIR_BYTES;
        const Words low = read<Words>(packed), high = look_up(table, read_nibbles(packed + 2 * PANEL_WIDTH));
        Words plain[2] = {interleave_bytes(low, high, 0), interleave_bytes(low, high, 1)};
        if (const bf16 *exception = twelve::exception(masks, exceptions, pair, PANEL_WIDTH))
            plain[0] = read<Words>(exception), plain[1] = read<Words>(exception + PANEL_WIDTH);
        use(reinterpret_cast<const bf16 *>(plain));
    }

    Words table;
    const twelve::Mask *masks;
    const bf16 *exceptions;
    const char *pairs;
};
#else
constexpr bool READS_12_BITS = false;
using PairsIn12Bits = Pairs<bf16>;
#endif

template <class X> struct Widened { using Type = float; };
template <> struct Widened<bf16> { using Type = bf16; };

// Some of a panel's pairs in the first cache, as the instruction that meets inputs of type X takes them.
template <class X> struct WidenedPairs {
    using Weight = typename Widened<X>::Type;
    static constexpr int PAIR_BYTES = 2 * PANEL_WIDTH * sizeof(Weight), MOST = (16 << 10) / PAIR_BYTES;

    template <class Reader> INLINE void fill(const Reader &panel, int64_t first, int64_t end) {
        Weight *to = reinterpret_cast<Weight *>(pairs);
        for (int64_t pair = first; pair < end; pair++, to += 2 * PANEL_WIDTH)
            panel.with_pair(pair, [&](const auto *from) INLINED {
                if constexpr (__is_same(Weight, bf16)) memcpy(to, from, PAIR_BYTES);
                else
                    UNROLLED for (int i = 0; i < 2 * PANEL_WIDTH; i += LANES)
                        store(to + i, inputs_of(from, i / PANEL_WIDTH, i % PANEL_WIDTH, PANEL_WIDTH));
            });
    }

    template <class Use> INLINE void with_pair(int64_t pair, const Use &use) const {
        use(reinterpret_cast<const Weight *>(pairs + pair * PAIR_BYTES));
    }

    char *pairs;
};

// Whether many tiles are faster on WidenedPairs. That has not been measured on Arm.
template <class Reader, class X> constexpr bool WORTH_WIDENING =
    WIDTH > 4 && !__is_same(X, int16_t) && !__is_same(Reader, Pairs<typename Widened<X>::Type>);

// Whether panels that meet inputs of type X take turns, with as many pairs each as can be widened.
template <class X> constexpr bool IN_STRIPS = true;

// Calls body.template operator()<the reader of the matrix's panels>().
template <class W, class Body> INLINE void with_reader(const Matrix &m, const Body &body) {
    if constexpr (READS_12_BITS && __is_same(W, bf16))
        if (m.dtype == DType::bf16_in_12_bits) return body.template operator()<PairsIn12Bits>();
    body.template operator()<Pairs<W>>();
}

}  // namespace
}  // namespace draftmesh
