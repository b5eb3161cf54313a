// Readers of a panel of grouped weights, a run of inputs at a time. One unpacks the weights on their
// way to the registers. The other reads what that one has left in the first cache.
#pragma once

#include "bytes.h"
#include "panels.h"

namespace draftmesh {
namespace {
namespace grouped {

constexpr int VECTORS = OUTPUTS / WIDTH;  // registers of a panel's outputs

// What a tile's loop needs to know of a format, whose codes have at most BITS bits once unpacked.
template <int CODE_BITS, int GROUPS_IN_RUN, bool HAS_OFFSETS> struct Codes {
    static constexpr int BITS = CODE_BITS, GROUPS = GROUPS_IN_RUN, EACH = QUADS / GROUPS;
    static constexpr int AT_ONCE = quads_at_once(BITS) < EACH ? quads_at_once(BITS) : EACH;
    static constexpr bool OFFSETS = HAS_OFFSETS;
};

// A block's scales or offsets.
struct Header {
    INLINE void read_from(const char *array, DType type) {
        const auto read_all = [&](const auto *from) {
            UNROLLED for (int v = 0; v < VECTORS; v++) values[v] = read_widened(from + v * WIDTH);
        };
        if (type == DType::float16) read_all(reinterpret_cast<const f16 *>(array));
        else if (type == DType::bfloat16) read_all(reinterpret_cast<const bf16 *>(array));
        else read_all(reinterpret_cast<const float *>(array));
    }

    Floats values[VECTORS];
};

// A place in a panel: before one of its runs.
struct Place {
    const char *block;
    int64_t run;  // of the block
};

template <int BITS, bool TABLE, int GROUPS, bool OFFSETS, class Factor = int8_t> class PackedRuns {
  public:
    using Format = Codes<TABLE ? 8 : BITS, GROUPS, OFFSETS>;
    // A bound on a run's cache lines: its codes, and two for its factors and its block's header.
    static constexpr int LINES = BITS * 4 * OUTPUTS / 64 + 2;

    INLINE PackedRuns(const Grouping &g, const Sizes &sizes, Place from)
        : g(g), sizes(sizes), table(biased<8>(read_table(g.table))) {
        enter(from.block);
        at += from.run * sizes.run, left -= from.run;
    }

    // Goes to the next run; the first call, to the first.
    INLINE void next() {
        if (!left) enter(at);
        factors = reinterpret_cast<const Factor *>(at), words = at + sizes.factors;
        at += sizes.run, left--;
    }

    // Reads a word again for its next quad, where no register is spare to keep it.
    INLINE void forget() { words = afresh(words); }

    INLINE Words codes(int v, int quad) const {
        const Words stored = quad_of<BITS, Words>(quad, [&](int i) { return read<Words>(words + 4 * (i * OUTPUTS + v * WIDTH)); });
        return TABLE ? look_up(table, stored) : biased<BITS>(stored);
    }

    INLINE Floats scale(int group, int v) const { return times_factor(scales, group, v); }
    INLINE Floats offset(int group, int v) const { return times_factor(offsets, GROUPS + group, v); }

  protected:
    INLINE void enter(const char *block) {
        scales.read_from(block, g.scale_type);
        if constexpr (OFFSETS) offsets.read_from(block + sizes.scales, g.offset_type);
        at = block + sizes.header, left = g.block / RUN;
    }

    INLINE Floats times_factor(const Header &header, int row, int v) const {
        return g.has_factors ? header.values[v] * read_widened(factors + row * OUTPUTS + v * WIDTH) : header.values[v];
    }

    const Grouping &g;
    const Sizes &sizes;
    Words table;
    Header scales, offsets;
    const char *at, *words;
    const Factor *factors;
    int64_t left;  // runs of this block
};

template <class Format> struct Unpacked {
    template <class Runs> INLINE void fill(Runs &runs) {
        runs.next();
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            UNROLLED for (int quad = 0; quad < QUADS; quad++) codes[v][quad] = runs.codes(v, quad);
            UNROLLED for (int g = 0; g < Format::GROUPS; g++) {
                scales[g][v] = runs.scale(g, v);
                if constexpr (Format::OFFSETS) offsets[g][v] = runs.offset(g, v);
            }
        }
    }

    Words codes[VECTORS][QUADS];
    Floats scales[Format::GROUPS][VECTORS], offsets[Format::GROUPS][VECTORS];
};

template <class F> class UnpackedRuns {
  public:
    using Format = F;

    explicit UnpackedRuns(const Unpacked<Format> *first) : after(first) {}

    INLINE void next() { after++; }
    INLINE void forget() {}
    INLINE Words codes(int v, int quad) const { return after[-1].codes[v][quad]; }
    INLINE Floats scale(int group, int v) const { return after[-1].scales[group][v]; }
    INLINE Floats offset(int group, int v) const { return after[-1].offsets[group][v]; }

  private:
    const Unpacked<Format> *after;
};

}  // namespace grouped
}  // namespace
}  // namespace draftmesh
