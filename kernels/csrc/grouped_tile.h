// The inner loops for grouped weights: some rows times a bundle of panels. Each sum takes the runs in order,
// in a lane of its own, so tiles and strips change no bit.
#pragma once

#include "amx.h"
#include "bundles.h"
#include "grouped_codebook.h"
#include "grouped_inputs.h"
#include "grouped_runs.h"

namespace draftmesh {
namespace {
namespace grouped {

// A tile counts for SIDE registers of outputs at a time. Where that is a whole panel, its float sums
// stay in registers too; elsewhere they wait in memory.
template <int ROWS, class Format> constexpr int SIDE = WIDTH == 8 && ROWS * (Format::AT_ONCE == 1 ? 2 : 1) <= 2 ? 4 : 2;
#if defined(__AVX512VNNI__)
template <class Format> constexpr int TALL = Format::GROUPS == 1 ? 6 : 4;
#elif defined(__AVX512F__) || defined(__aarch64__)
template <class Format> constexpr int TALL = 4;
#elif defined(__AVX2__)
template <class Format> constexpr int TALL = Format::AT_ONCE == 1 ? 5 : 6;
#else
template <class Format> constexpr int TALL = 1;
#endif
// The runs that a panel has in its turn.
constexpr int STRIP = WIDTH == 16 ? 16 : 8;
// From this many whole tiles on, it pays to unpack a strip once, into the first cache.
constexpr int TILES_WORTH_UNPACKING = 2;

// Codes with offsets have no zero point; see has_kernel.
template <class Format> INLINE Ints start_of(const Rounded &x, int group) {
    return Ints{} + (Format::OFFSETS && !code_bias(Format::BITS) ? 0 : x.start[group]);
}

// Adds one run to the sums of SIDE registers of outputs, from register `first` on. The tile's sums
// advance together, so that none waits for its last addition. A run fetches LINES lines from `later`
// on, spread over its quads, since a burst would stall the products.
template <int LINES, int SIDE, int ROWS, class Runs, class Format = typename Runs::Format>
INLINE void add_run(Runs &w, const Rounded *(&rows)[ROWS], int first, Floats (*sums)[VECTORS], const char *later) {
    constexpr int STEPS = VECTORS / SIDE * QUADS, REGISTERS = WIDTH == 8 ? 16 : 32;
    Floats terms[ROWS][SIDE];
    UNROLLED for (int g = 0; g < Format::GROUPS; g++) {
        Dot<Format::BITS> dots[ROWS][SIDE];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < SIDE; v++) dots[r][v] = Dot<Format::BITS>::from(start_of<Format>(*rows[r], g));
            rows[r] = afresh(rows[r]);  // read the inputs again for each side, rather than spill them
        }
        UNROLLED for (int quad = g * Format::EACH; quad < (g + 1) * Format::EACH; quad++) {
            const int step = first / SIDE * QUADS + quad;
            for (int line = step * LINES / STEPS; line < (step + 1) * LINES / STEPS; line++) prefetch((later = afresh(later)) + 64 * line);
            if (ROWS * SIDE > REGISTERS / 2 || WIDTH == 16) w.forget();
            Words codes[SIDE];
            UNROLLED for (int v = 0; v < SIDE; v++) codes[v] = w.codes(first + v, quad);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const Words inputs = Words{} + read<uint32_t>(rows[r]->values + 4 * quad);
                UNROLLED for (int v = 0; v < SIDE; v++) {
                    dots[r][v].add(codes[v], inputs);
                    if ((quad + 1) % Format::AT_ONCE == 0) dots[r][v] = {dots[r][v].total()};
                }
            }
        }
        UNROLLED for (int v = 0; v < SIDE; v++) {
            const Floats scale = w.scale(g, first + v);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const Floats count = __builtin_convertvector(dots[r][v].count, Floats);
                terms[r][v] = g ? fma(count, scale, terms[r][v]) : count * scale;
            }
        }
    }
    UNROLLED for (int g = 0; g < Format::GROUPS * Format::OFFSETS; g++) {
        Floats offsets[SIDE];
        UNROLLED for (int v = 0; v < SIDE; v++) offsets[v] = w.offset(g, first + v);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < SIDE; v++) terms[r][v] = fma(repeat(rows[r]->sum[g]), offsets[v], terms[r][v]);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < SIDE; v++)
            sums[r][first + v] = fma(terms[r][v], repeat(rows[r]->scale), sums[r][first + v]);
}

// Some of a panel's runs, and the rows that pass by them. Row r's sums are `sums[r]`.
struct Strip {
    int64_t first, end;
    const Rounded *const *rows;
    Floats (*sums)[VECTORS];
    Prefetcher ahead;
};

// Adds the strip to ROWS rows from `row` on. Each run fetches LINES lines.
template <int ROWS, int LINES, class Runs, class... From>
__attribute__((noinline)) void add_tile(Strip &strip, int row, const From &...from) {
    Runs w(from...);
    Prefetcher ahead = strip.ahead;
    const Rounded *rows[ROWS];
    constexpr int BESIDE = SIDE<ROWS, typename Runs::Format>;
    constexpr bool IN_REGISTERS = BESIDE == VECTORS;
    Floats held[ROWS][VECTORS], (*const kept)[VECTORS] = strip.sums + row;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        rows[r] = strip.rows[row + r] + strip.first;
        UNROLLED for (int v = 0; v < IN_REGISTERS * VECTORS; v++) held[r][v] = kept[r][v];
    }
    _Pragma("GCC unroll 1") for (const Rounded *end = strip.rows[row] + strip.end; rows[0] < end;) {
        const char *later = ahead.next();
        w.next();
        UNROLLED for (int first = 0; first < VECTORS; first += BESIDE)
            add_run<LINES, BESIDE>(w, rows, first, IN_REGISTERS ? held : afresh(kept), later);
        for (int r = 0; r < ROWS; r++) rows[r]++;
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < IN_REGISTERS * VECTORS; v++) kept[r][v] = held[r][v];
    strip.ahead = ahead;
}

// The same for 2 * AMX_ROWS rows, if the processor has AMX and they lie evenly apart. Returns the rows that it has done.
template <int LINES, class Format> int add_on_amx(Strip &strip, int row, int left, const Unpacked<Format> *w) {
#if defined(__AMX_BF16__)
    constexpr int ROWS = 2 * AMX_ROWS;
    const Rounded *const *rows = strip.rows + row;
    if (Format::GROUPS > 1 || left < ROWS) return 0;
    for (int r = 2; r < ROWS; r++)
        if (rows[r] - rows[r - 1] != rows[1] - rows[0]) return 0;
    for (int64_t run = strip.first; run < strip.end; run++, w++) {
        for (int tile = 0; tile < ROWS / TALL<Format>; tile++) strip.ahead.fetch<LINES>();
        Ints counts[ROWS][VECTORS];
        count_on_amx(w->codes, rows[0][run].values, (rows[1] - rows[0]) * sizeof(Rounded), counts);
        for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const Rounded &x = rows[r][run];
                Floats term = __builtin_convertvector(counts[r][v] + start_of<Format>(x, 0), Floats) * w->scales[0][v];
                if constexpr (Format::OFFSETS) term = fma(repeat(x.sum[0]), w->offsets[0][v], term);
                strip.sums[row + r][v] = fma(term, repeat(x.scale), strip.sums[row + r][v]);
            }
    }
    return ROWS;
#else
    return 0;
#endif
}

// `count` rows times a bundle's panels. Panel i's sums are from `sums[i * count]` on.
struct BundleProduct {
    Streams &streams;
    int panels;
    const Rounded *const *rows;
    int count;
    Floats (*sums)[VECTORS];
};

template <class Runs> void multiply_bundle(const Grouping &g, const Sizes &sizes, const BundleProduct &product) {
    using Format = typename Runs::Format;
    constexpr int ROWS = TALL<Format>, FEW_LINES = (Runs::LINES + TILES_WORTH_UNPACKING - 1) / TILES_WORTH_UNPACKING;
    const int runs = g.columns / RUN, in_block = g.block / RUN, count = product.count, tiles = (count + ROWS - 1) / ROWS;
    const bool unpacks = count >= TILES_WORTH_UNPACKING * ROWS;
    const int length = lesser(runs, STRIP), run_bytes = (int(sizes.block) + in_block - 1) / in_block;
    for (int first = 0; first < runs; first += length) {
        // All tiles share the fetching of the next strip, so that memory is never idle.
        Strip strip{first, lesser(runs, first + length), product.rows, product.sums, product.streams.from((first + length) * run_bytes, run_bytes, tiles)};
        for (int panel = 0; panel < product.panels; panel++, strip.sums += count) {
            const Place place{product.streams.start(panel) + first / in_block * sizes.block, first % in_block};
            int row = 0;
            if (unpacks) {
                Unpacked<Format> unpacked[STRIP];
                Runs packed(g, sizes, place);
                for (int i = 0; i < strip.end - first; i++) unpacked[i].fill(packed);
                while (const int done = add_on_amx<FEW_LINES>(strip, row, count - row, unpacked)) row += done;
                for (; row + ROWS <= count; row += ROWS) add_tile<ROWS, FEW_LINES, UnpackedRuns<Format>>(strip, row, &unpacked[0]);
            }
            for (int left = (count - row + ROWS - 1) / ROWS; left; left--)
                with_rows<ROWS>((count - row) / left, [&]<int HEIGHT>() {
                    add_tile<HEIGHT, Runs::LINES, Runs>(strip, row, g, sizes, place);
                    row += HEIGHT;
                });
        }
    }
}

using MultiplyBundle = void (*)(const Grouping &, const Sizes &, const BundleProduct &);

// The combinations are those that `has_kernel` allows.
MultiplyBundle kernel_for(const Grouping &g) {
    if (g.codebook.words) return g.groups == 1 ? multiply_bundle<CodebookRuns<1>> : multiply_bundle<CodebookRuns<2>>;
    if (g.fp8_factors) return multiply_bundle<PackedRuns<4, true, 2, false, fp8>>;
    MultiplyBundle kernel = multiply_bundle<PackedRuns<4, true, 1, false>>;
    if (!g.has_table)
        with_bits(g.bits, [&]<int BITS>() {
            if constexpr (BITS == 2 || BITS == 3 || BITS == 6) kernel = multiply_bundle<PackedRuns<BITS, false, 2, BITS == 2>>;
            else if (g.has_offsets) kernel = multiply_bundle<PackedRuns<BITS, false, 1, true>>;
            else kernel = multiply_bundle<PackedRuns<BITS, false, 1, false>>;
        });
    return kernel;
}

}  // namespace grouped
}  // namespace
}  // namespace draftmesh
