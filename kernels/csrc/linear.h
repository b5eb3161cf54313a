// Linear layers whose weights are floats, or int8 with one scale for each output.
#pragma once

#include "amx.h"
#include "grouped.h"
#include "pairs.h"
#include "product.h"
#include "threads.h"

namespace draftmesh {
namespace {

// Rows that one sweep over the weights serves: enough to be bound by arithmetic, few enough
// that their inputs stay in cache.
constexpr int SWEEP_ROWS = 8 * TILE_ROWS;

// The activation scale for one row: the smallest that cannot overflow an int32 sum.
float activation_scale(const float *x, int64_t inputs) {
    uint32_t top = __builtin_bit_cast(uint32_t, 1e-30f);  // magnitudes have the order of their bits, and NaN comes last
    for (int64_t k = 0; k < inputs; k++) {
        const uint32_t size = __builtin_bit_cast(uint32_t, x[k]) & 0x7fffffff;
        top = size > top ? size : top;
    }
    return __builtin_bit_cast(float, top) / lesser(INT16_MAX, INT32_MAX / (128 * inputs));
}

// Writes x as one row of a tile of `count` rows, rounded to X. Returns its activation scale.
template <class X> float interleave(const float *x, int count, int64_t inputs, X *to) {
    constexpr bool INTEGER = __is_same(X, int16_t);
    const float scale = INTEGER ? activation_scale(x, inputs) : 1, inverse = 1 / scale;
    for (int64_t k = 0; k < round_up(inputs, RUN); k += LANES) {
        alignas(64) float wide[LANES];
        X *out = to + k / RUN * count * RUN + k % RUN;
        store(wide, k < inputs ? load(x + k, inputs - k) : splat(0));
        _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) {  // left whole, it is vectorised
            // Adding ROUNDER leaves the nearest integer in the low bits.
            if constexpr (INTEGER) out[i] = __builtin_bit_cast(uint32_t, wide[i] * inverse + ROUNDER);
            else narrow(wide[i], out[i]);
        }
    }
    return scale;
}

// Adds pairs [first, end) of a panel to y, which is [ROWS][PANEL_WIDTH]. They start with a run, and so does x.
template <int ROWS, class Reader, class X>
__attribute__((noinline)) void multiply_tile(const Reader panel, const X *x, int64_t first, int64_t end, Prefetcher &shared, float *y) {
    // On widened pairs, several tiles share the fetching.
    constexpr int LINES = __is_same(Reader, WidenedPairs<X>) ? 1 : (Reader::PAIR_BYTES + 63) / 64;
    Prefetcher ahead = shared;
    Vec sums[ROWS][PANEL_VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = load(y + r * PANEL_WIDTH + v * LANES);
    for (int64_t pair = first; pair < end; x += ROWS * RUN) {
        const X *last = x + lesser(RUN, 2 * (end - pair));
        _Pragma("GCC unroll 1") for (const X *at = x; at < last; at += 2, pair++) {
            ahead.fetch<LINES>();
            panel.with_pair(pair, [&](const auto *w) INLINED { add_pair<RUN>(sums, w, PANEL_WIDTH, at); });
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
            store(y + r * PANEL_WIDTH + v * LANES, sums[r][v]);
    shared = ahead;
}

template <class Reader, class X>
void multiply(int rows, const Reader &panel, const X *x, int64_t first, int64_t end, Prefetcher &ahead, float *y) {
    with_rows(rows, [&]<int ROWS> () { multiply_tile<ROWS>(panel, x, first, end, ahead, y); });
}

#if !defined(__AVX512BF16__)
template <class Reader> void multiply(int rows, const Reader &panel, const WideBf16 *x, int64_t first, int64_t end, Prefetcher &ahead, float *y) {
    constexpr bool MAY_FAIL = WIDTH == 4;  // the wider sets always follow the rule, and have other layouts
    float before[TILE_ROWS * PANEL_WIDTH];
    if constexpr (MAY_FAIL) memcpy(before, y, rows * PANEL_WIDTH * sizeof(float));
    if (with_flushing([&] { multiply<Reader, WideBf16>(rows, panel, x, first, end, ahead, y); })) return;
    if constexpr (MAY_FAIL)
        for (int r = 0; r < rows; r++)
            for (int n = 0; n < PANEL_WIDTH; n++) {
                float sum = before[r * PANEL_WIDTH + n];
                for (int64_t step = 0; step < 2 * (end - first); step++) {
                    const int64_t k = step ^ 1;
                    const bf16 weight = reinterpret_cast<const bf16 *>(panel.pairs)[panel_index<bf16>(2 * first + k, n, PANEL_WIDTH)];
                    sum = flushing_fma(x[(k / RUN * rows + r) * RUN + k % RUN].value, widen(weight), sum);
                }
                y[r * PANEL_WIDTH + n] = sum;
            }
}
#endif

// The rows that one call of the inner loop multiplies with a panel.
struct Tile {
    const Matrix *matrix;
    int32_t first, count;
};

// Consecutive row tiles that share a weight matrix, so that each panel is read once for all of them.
struct Sweep {
    int32_t first, end;
};

// From this many tiles on, each strip of a panel is widened once, and all tiles then pass by it.
constexpr int TILES_WORTH_WIDENING = 3;

// Adds pairs [first, end) of a panel to y, which has all the tiles' rows. A row of inputs has `padded` of them.
template <class Reader, class X>
void multiply_strip(const Tile *tiles, int count, const Reader &panel, const X *inputs, int64_t padded, int64_t first, int64_t end,
                    Prefetcher &ahead, float *y) {
    const auto all_tiles = [&](const auto &reader, int64_t from) {
        for (const Tile *tile = tiles; tile < tiles + count; tile++)
            multiply(tile->count, reader, inputs + tile->first * padded + 2 * first * tile->count, from, from + end - first, ahead,
                     y + (tile->first - tiles->first) * PANEL_WIDTH);
    };
    if constexpr (WORTH_WIDENING<Reader, X>)
        if (count >= TILES_WORTH_WIDENING) {
            alignas(64) char room[WidenedPairs<X>::MOST * WidenedPairs<X>::PAIR_BYTES];
            WidenedPairs<X> widened{room};
            widened.fill(panel, first, end);
            return all_tiles(widened, 0);
        }
    all_tiles(panel, first);
}

// y is [the bundle's panels][the tiles' rows][PANEL_WIDTH].
template <class Reader, class X>
void multiply_bundle(const Tile *tiles, int count, const Bundle &bundle, Streams &streams, const X *inputs, float *y) {
    const Matrix &m = *tiles->matrix;
    const int64_t pairs = ceil_div(m.inputs, 2), length = IN_STRIPS<X> ? lesser(pairs, WidenedPairs<X>::MOST) : pairs;
    const int height = tiles[count - 1].first + tiles[count - 1].count - tiles->first;
    memset(y, 0, bundle.count * height * PANEL_WIDTH * sizeof(float));
    for (int64_t first = 0; first < pairs; first += length) {
        // All tiles share the fetching of the next strip, so that memory is never idle.
        Prefetcher ahead = streams.from((first + length) * Reader::PAIR_BYTES, Reader::PAIR_BYTES, count);
        for (uint32_t i = 0; i < bundle.count; i++)
            multiply_strip(tiles, count, Reader(m, bundle.panel(i)), inputs, round_up(m.inputs, RUN), first, lesser(pairs, first + length), ahead,
                           y + i * height * PANEL_WIDTH);
    }
}

template <class W> void linear_as(const Groups &in, const Product &product) {
    using X = typename InputFor<W>::Type;
    const Matrix &shape = *in.groups[0].matrix;
    const int64_t pairs = ceil_div(shape.inputs, 2), panels = panel_count(shape);
    const int64_t rows = rows_of(in);

    const int64_t padded = round_up(shape.inputs, RUN);
    X *inputs = static_cast<X *>(
        scratch(rows * (padded * sizeof(X) + sizeof(Tile) + sizeof(Sweep) + sizeof(float))));
    Tile *tiles = reinterpret_cast<Tile *>(inputs + rows * padded);
    Sweep *sweeps = reinterpret_cast<Sweep *>(tiles + rows);
    float *row_scales = reinterpret_cast<float *>(sweeps + rows);
    int32_t tile_count = 0, sweep_count = 0, tallest_sweep = 1;
    for (const Group *group = in.groups; group < in.groups + in.count; group++) {
        const int64_t count = ceil_div(group->count, TALLEST<W>), parts = ceil_div(group->count, SWEEP_ROWS);
        tallest_sweep = greater(tallest_sweep, lesser(group->count, SWEEP_ROWS));
        for (int64_t i = 0; i < parts; i++)
            sweeps[sweep_count++] = {int32_t(tile_count + count * i / parts),
                                     int32_t(tile_count + count * (i + 1) / parts)};
        for (int64_t i = 0; i < count; i++) {
            const int64_t first = group->count * i / count, end = group->count * (i + 1) / count;
            tiles[tile_count++] = {group->matrix, int32_t(group->first + first), int32_t(end - first)};
        }
    }
    const int64_t tallest = lesser(rows, TALLEST<W>);
    parallel_for(tile_count * tallest, [&](int64_t task) {
        const Tile &tile = tiles[task / tallest];
        if (const int r = task % tallest; r < tile.count)
            row_scales[tile.first + r] = interleave(product.x + input_at(in, tile.first + r) * shape.inputs, tile.count,
                                                    shape.inputs, inputs + tile.first * padded + r * RUN);
    });

    const Bundles bundles(sweep_count, panels, IN_STRIPS<X> ? SWEEP_ROWS / tallest_sweep : 1);
    parallel_for(bundles.size(), [&](int64_t task) {
        const Bundle bundle = bundles.at(task);
        const Sweep &sweep = sweeps[bundle.sweep];
        const Matrix &m = *tiles[sweep.first].matrix;
        const int first = tiles[sweep.first].first, height = tiles[sweep.end - 1].first + tiles[sweep.end - 1].count - first;
        for (uint32_t i = 0; i < bundle.count; i++) {
            if (m.scales) prefetch_floats<PANEL_WIDTH>(m.scales + bundle.panel(i) * PANEL_WIDTH);
            for (int r = 0; r < height; r++) prefetch_results<PANEL_WIDTH>(product, row_at(in, first + r), bundle.panel(i) * PANEL_WIDTH);
        }
        alignas(64) float sums[SWEEP_ROWS * PANEL_WIDTH];
        with_reader<W>(m, [&]<class Reader>() {
            Streams streams(bundle, bundles.after(task), pairs * Reader::PAIR_BYTES, [&](int other, int64_t panel) {
                const Matrix &its = *tiles[sweeps[other].first].matrix;
                const Reader reader(its.dtype == m.dtype ? its : m, panel);  // only some experts may be in 12 bits
                for (auto *line = static_cast<const char *>(reader.start()); line < reader.pairs; line += 64) prefetch(line);
                return reader.pairs;
            });
            multiply_bundle<Reader>(tiles + sweep.first, sweep.end - sweep.first, bundle, streams, inputs, sums);
        });
        for (uint32_t i = 0; i < bundle.count; i++) {
            const int64_t column = bundle.panel(i) * PANEL_WIDTH, width = lesser(PANEL_WIDTH, m.outputs - column);
            for (int r = 0; r < height; r++)
                for (int n = 0; n < width; n += LANES) {
                    Vec sum = load(sums + (i * height + r) * PANEL_WIDTH + n);
                    if constexpr (__is_same(W, int8_t)) {
                        sum = each([&](int part) { return __builtin_convertvector((Ints)sum.part[part], Floats); });
                        sum = sum * splat(row_scales[first + r]) * load(m.scales + column + n, width - n);
                    }
                    store_result(product, row_at(in, first + r), column + n, sum, width - n);
                }
        }
    });
}

void linear(const Groups &in, const Product &product) {
    const DType dtype = in.groups[0].matrix->dtype;
    if (dtype == DType::grouped) grouped_linear(in, product);
    else with_weight_type(dtype, [&]<class W>(W) { linear_as<W>(in, product); });
}

}  // namespace
}  // namespace draftmesh
