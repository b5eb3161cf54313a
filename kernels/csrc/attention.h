// Paged attention over a trunk and its tree. Keys are taken in segments of positions, whose results
// are merged in order. Within one, every sum has an order that only positions decide, and a masked
// key adds nothing. So a node gets the bits that it would get as the end of a plain sequence.
#pragma once

#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

// Part of the arithmetic: a context may be divided among threads at its multiples, and nowhere else.
constexpr int SEGMENT = 256;
constexpr float NO_SCORE = -__FLT_MAX__;  // unlike MASKED, it can be subtracted from itself

// The slot that this one would be as the end of a plain sequence.
INLINE int place_of(const Span &span, int slot) {
    return slot < span.trunk ? slot : span.trunk + span.depths[slot - span.trunk];
}

// What one tile of queries reads of a segment: slots [begin, last) of one kv head. Their scores
// lie from slot `first` on, which starts a vector of its block. Later segments end at `horizon`.
template <class T> struct Keys {
    const Cache &cache;
    const Span &span;
    int layer, kv_head, first, begin, last, horizon;

    const T *keys(int slot) const { return keys_of<T>(cache, block(slot), layer, kv_head); }
    const T *values(int slot) const { return values_of<T>(cache, block(slot), layer, kv_head); }
    int block(int slot) const { return span.blocks[slot / cache.block_size]; }
    // Blocks lie far apart, so the processor's own prefetcher cannot follow them.
    // On Zen 5 they are still read at 22 GB/s to the weights' 30; huge pages and interleaved prefetching do not help.
    int ahead(int slot) const { return lesser(slot + 2 * cache.block_size, horizon - 1); }
};

// queries is [head_dim / 2][ROWS][2]; scores is [ROWS][stride], from slot `first` on.
template <int ROWS, class T>
void score(const Keys<T> &in, const float *queries, T *spare_panel, float *scores, int64_t stride) {
    const int block_size = in.cache.block_size, head_dim = in.cache.head_dim;
    for (int base = in.first - in.first % block_size; base < in.last; base += block_size) {
        const T *keys = in.keys(base), *next_keys = in.keys(in.ahead(base));
        for (int n = greater(0, in.first - base); n < block_size && base + n < in.last; n += LANES) {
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

// Hides from the row at `slot` all but the keys of its own path whose places are in [low, high).
void mask(const Span &span, int slot, int low, int high, int first, int count, float *scores) {
    for (int s = first; s < lesser(lesser(low, span.trunk), first + count); s++) scores[s - first] = MASKED;
    const int end = high <= span.trunk ? lesser(high, slot + 1) : slot + 1;
    for (int s = greater(first, end); s < first + count; s++) scores[s - first] = MASKED;
    for (int s = end - 1, ancestor = slot; s >= span.trunk; s--) {
        const bool on_path = s == ancestor;
        if (on_path) ancestor = span.trunk + span.parents[s - span.trunk];
        if (!on_path || place_of(span, s) < low || place_of(span, s) >= high) scores[s - first] = MASKED;
    }
}

// A softmax that is not yet normalised: the greatest score, whose weight is 1, and the weights' sum.
struct Softmax {
    float top = NO_SCORE, total = 0;
};

// Turns the scores of slots [first, last), padded to whole vectors, into weights. Each is summed in
// the lane of its place. Which lane comes first does not matter, since `fold` is the same for any rotation.
Softmax exponentiate(const Span &span, int first, int last, float scale, float *scores) {
    const int count = round_up(last - first, LANES);
    const int in_place = last > span.trunk ? (span.trunk - first) / LANES * LANES : count;
    Vec tops = splat(NO_SCORE), sums = splat(0);
    for (int i = 0; i < count; i += LANES) tops = max(load(scores + i), tops);
    const float top = greatest(tops);
    for (int i = 0; i < count; i += LANES) {
        const Vec weights = exp((load(scores + i) - splat(top)) * splat(scale));
        store(scores + i, weights);
        if (i < in_place) sums = sums + weights;
    }
    float lanes[LANES];
    store(lanes, sums);
    for (int s = first + in_place; s < last; s++) lanes[(place_of(span, s) - first) % LANES] += scores[s - first];
    return {top, total(load(lanes))};
}

// Adds a segment's softmax and its `size` weighted values to those of the segments before it.
void merge(Softmax next, const float *mixed, int size, float scale, Softmax &all, float *merged) {
    const float top = next.top > all.top ? next.top : all.top;
    const Floats factors = exp(Floats{all.top - top, next.top - top} * scale);
    all = {top, fma(next.total, factors[1], all.total * factors[0])};
    for (int d = 0; d < size; d += LANES)
        store(merged + d, fma(load(mixed + d), splat(factors[1]), load(merged + d) * splat(factors[0])));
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
    for (int base = in.begin - in.begin % in.cache.block_size; base < in.last; base += in.cache.block_size) {
        const int begin = greater(0, in.begin - base);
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

// `mix` multiplies a masked key's value by 0, which gives NaN if it is not finite. Then this does
// the rows again without those keys, or a row would depend on the others of its tile.
template <class T> void repair(const Keys<T> &in, int rows, const float *weights, int64_t stride, float *mixed) {
    const int head_dim = in.cache.head_dim, padded = round_up(head_dim, LANES);
    Vec probe = splat(0);
    for (int i = 0; i < rows * padded; i += LANES) probe = probe + load(mixed + i);
    if (__builtin_expect(!__builtin_isnan(total(probe)), 1)) return;
    memset(mixed, 0, rows * padded * sizeof(float));
    for (int r = 0; r < rows; r++, weights += stride, mixed += padded)
        for (int s = in.begin; s < in.last; s++) {
            const float weight = weights[s - in.first];
            const T *value = in.values(s) + s % in.cache.block_size * head_dim;
            for (int d = 0; weight != 0 && d < head_dim; d += LANES)
                store(mixed + d, fma(splat(weight), load(value + d, head_dim - d), load(mixed + d)));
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
    const int oldest = greater(cache.first_slot, lesser(slot(0), span.trunk) + 1 - window), horizon = slot(ROWS - 1) + 1;
    const int64_t stride = round_up(SEGMENT + greater(0, horizon - span.trunk), LANES) + 2 * LANES;
    const int64_t padded = round_up(head_dim, LANES);

    float *scores = static_cast<float *>(scratch(4 * (ROWS * (stride + 3 * padded) + LANES * padded)));
    float *interleaved = scores + ROWS * stride, *mixed = interleaved + ROWS * padded, *merged = mixed + ROWS * padded;
    int slots[ROWS], deepest = 0;
    for (int r = 0; r < ROWS; r++) {
        slots[r] = slot(r), deepest = greater(deepest, place_of(span, slots[r]));
        const float *query = queries + offset(r);
        for (int k = 0; k < head_dim; k += 2) memcpy(interleaved + k * ROWS + 2 * r, query + k, 8);
    }
    Softmax all[ROWS], next[ROWS];
    memset(merged, 0, ROWS * padded * sizeof(float));
    for (int low = oldest - (oldest + span.dropped) % SEGMENT; low <= deepest; low += SEGMENT) {
        // A tree's slots are not in the order of their places, so a segment that reaches it reads it all.
        const int high = low + SEGMENT, begin = greater(oldest, lesser(low, span.trunk));
        const int first = begin - begin % cache.block_size % LANES, last = high <= span.trunk ? lesser(high, horizon) : horizon;
        const Keys<T> in{cache, span, layer, kv_head, first, begin, last, horizon};
        score<ROWS>(in, interleaved, reinterpret_cast<T *>(merged + ROWS * padded), scores, stride);
        for (int r = 0; r < ROWS; r++) {
            const int seen = greater(greater(low, oldest), place_of(span, slots[r]) + 1 - window);
            mask(span, slots[r], seen, high, first, round_up(last - first, LANES), scores + r * stride);
            next[r] = exponentiate(span, first, last, scale, scores + r * stride);
        }
        memset(mixed, 0, ROWS * padded * sizeof(float));
        mix<ROWS>(in, scores, stride, mixed);
        repair(in, ROWS, scores, stride, mixed);
        for (int r = 0; r < ROWS; r++) merge(next[r], mixed + r * padded, padded, scale, all[r], merged + r * padded);
    }
    for (int r = 0; r < ROWS; r++) {
        const float sink = sinks ? exp(repeat(fma(-all[r].top, scale, sinks[head(r)])))[0] : 0;
        // Adding 0 hides the sign of a zero, which a masked key can change.
        for (int d = 0; d < head_dim; d += LANES)
            store(y + offset(r) + d, (load(merged + r * padded + d) + splat(0)) / splat(all[r].total + sink), head_dim - d);
    }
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
