// Sparse MLA: each row scores the index keys of its path, and attends to the best. A score depends
// only on its row and its key, so a tree's node chooses what the end of a plain sequence would.
#pragma once

#include "latent.h"

namespace draftmesh {
namespace {

constexpr int SCORED_ROWS = 16;  // at a time, which bounds the memory of their scores

// Scores as integers of the same order. HIDDEN is below all of them, and NaN below all numbers.
constexpr uint32_t HIDDEN = 0;

inline uint32_t merit_of(float score) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, score + 0.f);
    return score != score ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

// Writes the slots of the `wanted` greatest merits in order, and -1 for any that are lacking. Ties go to the lower.
void write_best(const uint32_t *merits, int first, int end, int wanted, int32_t *slots) {
    uint32_t least = 0;  // the wanted-th greatest, found a byte at a time
    int ties = wanted;   // how many may equal it
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {}, byte = 255;
        for (int slot = first; slot < end; slot++)
            if (uint64_t(merits[slot] ^ least) >> (shift + 8) == 0) counts[merits[slot] >> shift & 255]++;
        while (byte && counts[byte] < ties) ties -= counts[byte--];
        least |= uint32_t(byte) << shift;
    }
    int count = 0;
    for (int slot = first; slot < end; slot++)
        if (merits[slot] > least || (merits[slot] == least && least != HIDDEN && ties-- > 0)) slots[count++] = slot;
    while (count < wanted) slots[count++] = -1;
}

// `width` elements of each of some cached keys, which begin at at(i), as floats.
template <class At> Patch widened(int count, int width, float *room, At at) {
    for (int i = 0; i < count; i++) {
        const auto *key = at(i);
        for (int k = 0; k < width; k += LANES) store(room + i * PATCH_COLUMNS + k, load(key + k, width - k));
    }
    return {room, PATCH_COLUMNS};
}

// One row's merits of `count` slots. Each head has a lane: `queries` is [tile of heads][size][LANES].
template <class T>
void score_patch(const Cache &cache, const Span &span, int layer, const Index &index, const float *queries,
                 const float *weights, int first, int count, uint32_t *merits) {
    alignas(64) float room[PATCH_KEYS * PATCH_COLUMNS], dots[PATCH_KEYS * LANES], sums[PATCH_KEYS * LANES] = {};
    for (int head = 0; head < index.heads; head += LANES) {
        memset(dots, 0, sizeof dots);
        for (int column = 0; column < index.size; column += PATCH_COLUMNS) {
            const int width = lesser(PATCH_COLUMNS, index.size - column), start = cache.head_dim - index.size + column;
            if (head == 0 || index.size > PATCH_COLUMNS)
                widened(count, width, room, [&](int i) { return latent_of<T>(cache, span.blocks, layer, first + i) + start; });
            accumulate<1>(room, PATCH_COLUMNS, 1, count, queries + head * index.size + column * LANES, width, dots);
        }
        const Vec weight = load(weights + head, index.heads - head);
        for (int i = 0; i < count * LANES; i += LANES)
            store(sums + i, fma(max(splat(0), load(dots + i)), weight, load(sums + i)));
    }
    for (int i = 0; i < count; i++) merits[first + i] = merit_of(total(load(sums + i * LANES)));
}

// For the rows of `rows` slots from `start` on.
template <class T>
void choose_for(const Cache &cache, const Span &span, int layer, const Index &index, int start, int rows) {
    const int64_t end = start + rows, first_row = span.first_row + start - span.start;
    const int64_t per_row = round_up(index.heads, LANES) * index.size, patches = ceil_div(end - cache.first_slot, PATCH_KEYS);
    float *queries = static_cast<float *>(scratch(rows * (per_row + end) * sizeof(float)));
    uint32_t *merits = reinterpret_cast<uint32_t *>(queries + rows * per_row);
    const bool all_fit = end - cache.first_slot <= index.chosen;

    if (!all_fit) {
        parallel_for(rows, [&](int64_t row) {
            const float *from = index.queries + (first_row + row) * index.heads * index.size;
            float *to = static_cast<float *>(memset(queries + row * per_row, 0, per_row * sizeof(float)));
            for (int head = 0; head < index.heads; head++)
                for (int k = 0; k < index.size; k++) to[(head / LANES * index.size + k) * LANES + head % LANES] = *from++;
        });
        parallel_for(patches * rows, [&](int64_t task) {
            const int row = task % rows, first = cache.first_slot + task / rows * PATCH_KEYS;
            score_patch<T>(cache, span, layer, index, queries + row * per_row,
                           index.weights + (first_row + row) * index.heads, first, lesser(PATCH_KEYS, end - first),
                           merits + row * end);
        });
    }
    parallel_for(rows, [&](int64_t row) {
        uint32_t *its = merits + row * end;
        const int own = start + row;
        for (int slot = cache.first_slot; all_fit && slot <= own; slot++) its[slot] = merit_of(0);
        for (int slot = own, ancestor = own; slot >= span.trunk; slot--)
            if (slot == ancestor) ancestor = span.trunk + span.parents[slot - span.trunk];
            else its[slot] = HIDDEN;
        write_best(its, cache.first_slot, own + 1, index.chosen, index.slots + (first_row + row) * index.chosen);
    });
}

void choose_keys(const Cache &cache, const Batch &batch, int layer, const Index &index) {
    with_cache_type(cache.dtype, [&]<class T>(T) {
        for (const Span *span = batch.spans; span < batch.spans + batch.span_count; span++)
            for (int start = span->start; start < span->end; start += SCORED_ROWS)
                choose_for<T>(cache, *span, layer, index, start, lesser(SCORED_ROWS, span->end - start));
    });
}

// For `attend_in_lanes`: some heads of one row, and the keys that it has chosen.
template <class T> struct ChosenTile {
    const Cache &cache;
    const int32_t *blocks, *slots;
    const float *first_query;
    float *y;
    int layer, queries, keys, key_dim, value_dim;

    const float *query(int q) const { return first_query + q * key_dim; }
    float *result(int q) const { return y + q * value_dim; }
    int last_seen(int) const { return keys; }
    bool sees(int, int) const { return false; }
    void report(int, float, double) const {}

    template <class Body> void each(int64_t count, const Body &body) const {
        for (int64_t i = 0; i < count; i++) body(i);
    }

    Patch key_patch(int from, int count, int column, int width, float *room) const {
        return widened(count, width, room, [&](int i) { return latent_of<T>(cache, blocks, layer, slots[from + i]) + column; });
    }

    Patch value_patch(int from, int count, int column, int width, float *room) const {
        return key_patch(from, count, column, width, room);
    }
};

void attend_chosen(const Cache &cache, const Batch &batch, int layer, float scale, const Choice &choice, float *y) {
    const Span &last = batch.spans[batch.span_count - 1];
    const int64_t tiles = ceil_div(cache.heads, QUERIES);
    parallel_for((last.first_row + last.end - last.start) * tiles, [&](int64_t task) {
        const int64_t row = task / tiles, first = task % tiles * QUERIES, head = row * cache.heads + first;
        const Span *span = &last;
        while (span->first_row > row) span--;
        const int32_t *slots = choice.slots + row * choice.chosen;
        int keys = 0;
        while (keys < choice.chosen && slots[keys] >= 0) keys++;
        with_cache_type(cache.dtype, [&]<class T>(T) {
            attend_in_lanes(ChosenTile<T>{cache, span->blocks, slots, choice.queries + head * choice.size,
                                          y + head * cache.latent, layer, int(lesser(QUERIES, cache.heads - first)),
                                          keys, choice.size, cache.latent},
                            scale);
        });
    });
}

}  // namespace
}  // namespace draftmesh
