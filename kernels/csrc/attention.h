// Paged attention over a trunk and its tree. Every sum over keys runs in slot order, one key at a
// time, and a masked key adds an exact zero. A node's ancestors lie in slot order too, so it gets
// the bits that it would get as the end of a plain sequence, wherever its siblings are stored.
#pragma once

#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

// What one tile of queries reads: slots [first, last) of one kv head. `first` starts a block.
template <class T> struct Keys {
    const Cache &cache;
    const Span &span;
    int layer, kv_head, first, last;

    const T *keys(int slot) const { return keys_of<T>(cache, block(slot), layer, kv_head); }
    const T *values(int slot) const { return values_of<T>(cache, block(slot), layer, kv_head); }
    int block(int slot) const { return span.blocks[slot / cache.block_size]; }
    // Blocks lie far apart, so the processor's own prefetcher cannot follow them.
    // On Zen 5 they are still read at 22 GB/s to the weights' 30; huge pages and interleaved prefetching do not help.
    int ahead(int slot) const { return lesser(slot + 2 * cache.block_size, last - 1); }
};

// queries is [head_dim / 2][ROWS][2]; scores is [ROWS][stride], from slot `first` on.
template <int ROWS, class T>
void score(const Keys<T> &in, const float *queries, T *spare_panel, float *scores, int64_t stride) {
    const int block_size = in.cache.block_size, head_dim = in.cache.head_dim;
    for (int base = in.first; base < in.last; base += block_size) {
        const T *keys = in.keys(base), *next_keys = in.keys(in.ahead(base));
        for (int n = 0; n < block_size && base + n < in.last; n += LANES) {
            const T *panel = keys + panel_index<T>(0, n, block_size);
            int64_t width = block_size;
            if (block_size - n < LANES) {  // a whole vector would read past the block
                memset(spare_panel, 0, head_dim * LANES * sizeof(T));
                for (int k = 0; k < head_dim; k++)
                    for (int i = n; i < block_size; i++)
                        spare_panel[panel_index<T>(k, i - n, LANES)] = keys[panel_index<T>(k, i, block_size)];
                panel = spare_panel, width = LANES;
            }
            Vec sums[ROWS][1];
            UNROLLED for (int r = 0; r < ROWS; r++) sums[r][0] = splat(0);
            for (int k = 0; k < head_dim; k += 2) {
                __builtin_prefetch(next_keys + k * block_size + 2 * n, 0, 2);
                add_pair(sums, panel + k * width, width, queries + k * ROWS);
            }
            UNROLLED for (int r = 0; r < ROWS; r++)
                store(scores + r * stride + base + n - in.first, sums[r][0]);
        }
    }
}

// Hides from the row at `slot` all but its own path, and of that all but the last `window` keys.
void mask(const Span &span, int slot, int window, int first, int64_t count, float *scores) {
    for (int64_t i = slot + 1 - first; i < count; i++) scores[i] = MASKED;
    int ancestor = slot;
    for (int s = slot; s >= span.trunk; s--) {
        const bool on_path = s == ancestor;
        if (on_path) ancestor = span.trunk + span.parents[s - span.trunk];
        if (on_path && window > 0) window--;
        else scores[s - first] = MASKED;
    }
    for (int s = first; s <= ancestor - window; s++) scores[s - first] = MASKED;
}

// Turns `count` scores, a multiple of LANES, into softmax weights that are not yet normalised.
// Returns the greatest score, whose weight is 1.
float exponentiate(float *scores, int64_t count, float scale) {
    Vec tops = splat(MASKED);
    for (int64_t i = 0; i < count; i += LANES) tops = max(tops, load(scores + i));
    const float top = greatest(tops);
    for (int64_t i = 0; i < count; i += LANES)
        store(scores + i, exp((load(scores + i) - splat(top)) * splat(scale)));
    return top;
}

// Adds `count` weighted values to VECS vectors of each row of mixed. `left` of each lie in the head.
template <int ROWS, int VECS, class T>
INLINE void mix_vectors(const T *values, const T *next, int head_dim, int count, int left, const float *weights,
                        int64_t stride, float *mixed) {
    const int padded = round_up(head_dim, LANES);
    Vec sums[ROWS][VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = load(mixed + r * padded + v * LANES);
    for (int i = 0; i < count; i++, values += head_dim, next += head_dim) {
        UNROLLED for (size_t k = 0; k < VECS * LANES; k += 64 / sizeof(T)) __builtin_prefetch(next + k, 0, 2);
        Vec value[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) value[v] = load(values + v * LANES, left);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Vec weight = splat(weights[r * stride + i]);
            UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = fma(weight, value[v], sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECS; v++) store(mixed + r * padded + v * LANES, sums[r][v]);
}

// Adds the weighted values to mixed, [ROWS][head_dim rounded up to LANES].
template <int ROWS, class T>
void mix(const Keys<T> &in, const float *weights, int64_t stride, float *mixed) {
    constexpr int FIT = TILE_ROWS * PANEL_VECS / ROWS, VECS = FIT >= 4 ? 4 : FIT >= 2 ? 2 : 1;
    const int head_dim = in.cache.head_dim;
    for (int base = in.first; base < in.last; base += in.cache.block_size) {
        const int begin = greater(0, in.cache.first_slot - base);
        const int count = lesser(in.cache.block_size, in.last - base) - begin;
        const T *values = in.values(base) + begin * head_dim, *next = in.values(in.ahead(base));
        const float *weight = weights + base + begin - in.first;
        int d = 0;
        for (; d + VECS * LANES <= head_dim; d += VECS * LANES)
            mix_vectors<ROWS, VECS>(values + d, next + d, head_dim, count, LANES, weight, stride, mixed + d);
        for (; d < head_dim; d += LANES)
            mix_vectors<ROWS, 1>(values + d, next + d, head_dim, count, head_dim - d, weight, stride, mixed + d);
    }
}

template <int ROWS, class T>
void attend(const Cache &cache, const Span &span, int first_query, int layer, int kv_head,
            float scale, int window, const float *sinks, const float *queries, float *y) {
    const int head_dim = cache.head_dim, group = cache.heads / cache.kv_heads;
    const auto slot = [&](int r) { return span.start + (first_query + r) / group; };
    const auto head = [&](int r) { return kv_head * group + (first_query + r) % group; };
    const auto offset = [&](int r) {
        const int64_t row = span.first_row + (first_query + r) / group;
        return (row * cache.heads + head(r)) * head_dim;
    };
    const int oldest = greater(0, lesser(slot(0), span.trunk) + 1 - window);
    const Keys<T> in{cache, span, layer, kv_head, oldest - oldest % cache.block_size, slot(ROWS - 1) + 1};
    const int64_t count = round_up(in.last - in.first, LANES), stride = count + LANES;
    const int64_t padded = round_up(head_dim, LANES);

    float *scores = static_cast<float *>(scratch(4 * (ROWS * (stride + 2 * padded) + LANES * padded)));
    float *interleaved = scores + ROWS * stride, *mixed = interleaved + ROWS * padded;
    for (int r = 0; r < ROWS; r++) {
        const float *query = queries + offset(r);
        for (int k = 0; k < head_dim; k += 2) memcpy(interleaved + k * ROWS + 2 * r, query + k, 8);
    }
    score<ROWS>(in, interleaved, reinterpret_cast<T *>(mixed + ROWS * padded), scores, stride);
    double totals[ROWS] = {};  // a sequential float sum would drift over a long context
    for (int r = 0; r < ROWS; r++) {
        mask(span, slot(r), window, in.first, count, scores + r * stride);
        for (int s = in.first; s < cache.first_slot; s++) scores[r * stride + s - in.first] = MASKED;
        const float top = exponentiate(scores + r * stride, count, scale);
        if (sinks) totals[r] = exp(repeat(sinks[head(r)] - top * scale))[0];
    }
    for (int i = 0; i < in.last - in.first; i++)
        UNROLLED for (int r = 0; r < ROWS; r++) totals[r] += scores[r * stride + i];
    memset(mixed, 0, ROWS * padded * sizeof(float));
    mix<ROWS>(in, scores, stride, mixed);
    for (int r = 0; r < ROWS; r++)
        for (int d = 0; d < head_dim; d += LANES)
            store(y + offset(r) + d, load(mixed + r * padded + d) / splat(totals[r]), head_dim - d);
}

void attention(const Cache &cache, const Batch &batch, int layer, float scale, int window, const float *sinks,
               const float *queries, float *y) {
    with_cache_type(cache.dtype, [&]<class T>(T) {
        parallel_for(int64_t(cache.kv_heads) * batch.tile_count, [&](int64_t task) {
            const QueryTile &tile = batch.tiles[task % batch.tile_count];
            with_rows(tile.count, [&]<int ROWS> () {
                attend<ROWS, T>(cache, batch.spans[tile.span], tile.first, layer,
                                task / batch.tile_count, scale, window, sinks, queries, y);
            });
        });
    });
}

}  // namespace
}  // namespace draftmesh
