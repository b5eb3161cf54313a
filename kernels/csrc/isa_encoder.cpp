// An encoder's kernels for one instruction set; see isa.cpp.
#include "encoder.h"
#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

constexpr int TASK_ROWS = 8;  // a row alone is too little work to share out

template <class Body> void for_rows(int64_t rows, const Body &body) {
    parallel_for(ceil_div(rows, TASK_ROWS), [&](int64_t task) {
        for (int64_t row = task * TASK_ROWS; row < lesser(rows, (task + 1) * TASK_ROWS); row++) body(row);
    });
}

void layer_norm(const float *x, int64_t rows, int64_t size, const float *weight, const float *bias, float eps,
                float *y) {
    for_rows(rows, [&](int64_t row) {
        const float *in = x + row * size;
        float *out = y + row * size;
        Vec sums = splat(0), squares = splat(0);
        for (int64_t i = 0; i < size; i += LANES) sums = sums + load(in + i, size - i);
        const Vec mean = splat(total(sums) / size);
        for (int64_t i = 0; i < size; i += LANES) {
            store(out + i, load(in + i, size - i) - mean, size - i);
            const Vec centred = load(out + i, size - i);  // with zeros past the row's end
            squares = fma(centred, centred, squares);
        }
        const Vec scale = splat(1 / __builtin_sqrtf(total(squares) / size + eps));
        for (int64_t i = 0; i < size; i += LANES)
            store(out + i, fma(load(out + i, size - i) * scale, load(weight + i, size - i), load(bias + i, size - i)),
                  size - i);
    });
}

// x * Phi(x). The tail Phi(-|x|) is Abramowitz and Stegun's 7.1.26, which is within 1e-7.
INLINE Floats gelu_erf(Floats x) {
    const Floats t = 1 / fma((Floats)((Words)x & 0x7fffffff), repeat(0.231641888f), repeat(1));
    constexpr float terms[] = {-0.726576013f, 0.710706871f, -0.142248368f, 0.127414796f};
    Floats sum = repeat(0.530702714f);
    UNROLLED for (int i = 0; i < 4; i++) sum = fma(sum, t, repeat(terms[i]));
    const Floats tail = sum * t * exp(x * x * -.5f);
    return x * (x < 0 ? tail : 1 - tail);
}

template <Ungated KIND> INLINE Floats activated(Floats x) {
    if constexpr (KIND == Ungated::gelu_erf) return gelu_erf(x);
    if constexpr (KIND == Ungated::relu2) return x < 0 ? Floats{} : x * x;
    if constexpr (KIND == Ungated::tanh) return 1 - 2 / (exp(x * 2) + 1);
    return x / (1 + exp(0 - x * fma(x * x, repeat(0.0713548163f), repeat(1.59576912f))));
}

template <Ungated KIND> void activate_as(const float *x, int64_t rows, int64_t size, float *y) {
    for_rows(rows, [&](int64_t row) {
        for (int64_t i = 0, at = row * size; i < size; i += LANES, at += LANES) {
            const Vec v = load(x + at, size - i);
            store(y + at, each([&](int part) { return activated<KIND>(v.part[part]); }), size - i);
        }
    });
}

void activate(Ungated kind, const float *x, int64_t rows, int64_t size, float *y) {
    if (kind == Ungated::gelu_erf) activate_as<Ungated::gelu_erf>(x, rows, size, y);
    else if (kind == Ungated::gelu_tanh) activate_as<Ungated::gelu_tanh>(x, rows, size, y);
    else if (kind == Ungated::relu2) activate_as<Ungated::relu2>(x, rows, size, y);
    else activate_as<Ungated::tanh>(x, rows, size, y);
}

// In attention each query has a lane of its own. So keys and values need no transposing, a head
// may have any size, and a softmax never crosses lanes.
constexpr int KEY_SEGMENT = 256;

// sums[i] = the sum over k of scalars[i * across + k * along] * vectors[k].
template <int ROWS>
__attribute__((noinline)) void multiply_rows(const float *scalars, int64_t across, int64_t along, const Vec *vectors,
                                             int depth, Vec *sums) {
    Vec own[ROWS][1];
    UNROLLED for (int r = 0; r < ROWS; r++) own[r][0] = splat(0);
    add_products(own, scalars, across, along, reinterpret_cast<const float *>(vectors), depth);
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = own[r][0];
}

INLINE void multiply_lanes(const float *scalars, int64_t across, int64_t along, const Vec *vectors, int depth,
                           int count, Vec *sums) {
    for (int tiles = ceil_div(count, TILE_ROWS), first = 0, rows; tiles; tiles--, first += rows) {
        rows = (count - first) / tiles;
        with_rows(rows, [&]<int ROWS> () {
            multiply_rows<ROWS>(scalars + first * across, across, along, vectors, depth, sums + first);
        });
    }
}

// Turns scores into weights, and returns their sum: key p's goes to sum p % 16, and those are folded.
INLINE Vec weigh(Vec *scores, int count, Vec top, Vec scale) {
    Vec sums[LANES];
    for (Vec &sum : sums) sum = splat(0);
    for (int p = 0; p < count; p++) sums[p % LANES] = sums[p % LANES] + (scores[p] = exp((scores[p] - top) * scale));
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) sums[i] = sums[i] + sums[i + half];
    return sums[0];
}

void attend_block(const PackedRows &in, const QueryBlock &block, int head, float factor) {
    const int size = in.head_dim, tiles = ceil_div(block.count, LANES);
    const int64_t width = int64_t(in.heads + 2 * in.kv_heads) * size;
    const Vec scale = splat(factor), lowest = splat(-__FLT_MAX__);

    const int64_t vectors = (2 * tiles + 1) * size + KEY_SEGMENT;
    Vec *queries = static_cast<Vec *>(scratch(vectors * sizeof(Vec) + 2 * KEY_SEGMENT * size * sizeof(float)));
    Vec *merged = queries + tiles * size, *mixed = merged + tiles * size, *scores = mixed + size;
    float *keys = reinterpret_cast<float *>(scores + KEY_SEGMENT), *values = keys + KEY_SEGMENT * size;
    const auto lane_of = [&](Vec *all, int query) {
        return reinterpret_cast<float *>(all + query / LANES * size) + query % LANES;
    };
    memset(queries, 0, 2 * tiles * size * sizeof(Vec));
    for (int q = 0; q < block.count; q++) {
        const float *query = in.qkv + (block.first + q) * width + head * size;
        float *lane = lane_of(queries, q);
        for (int d = 0; d < size; d++) lane[d * LANES] = query[d];
    }

    Vec tops[BLOCK_QUERIES / LANES], totals[BLOCK_QUERIES / LANES];
    for (int t = 0; t < tiles; t++) tops[t] = lowest, totals[t] = splat(0);
    const float *key = in.qkv + block.first_key * width + (in.heads + head / (in.heads / in.kv_heads)) * size;
    for (int64_t left = block.keys; left > 0; left -= KEY_SEGMENT) {
        const int count = lesser(left, KEY_SEGMENT);
        for (int p = 0; p < count; p++, key += width) {  // in qkv they crowd into a few cache sets
            memcpy(keys + p * size, key, size * sizeof(float));
            memcpy(values + p * size, key + in.kv_heads * size, size * sizeof(float));
        }
        for (int t = 0; t < tiles; t++) {
            multiply_lanes(keys, size, 1, queries + t * size, size, count, scores);
            Vec top = lowest;
            for (int p = 0; p < count; p++) top = max(scores[p], top);
            const Vec sum = weigh(scores, count, top, scale);
            multiply_lanes(values, 1, size, scores, count, size, mixed);
            const Vec greatest = max(top, tops[t]);
            const Vec earlier = exp((tops[t] - greatest) * scale), own = exp((top - greatest) * scale);
            tops[t] = greatest, totals[t] = fma(sum, own, totals[t] * earlier);
            for (int d = 0; d < size; d++) merged[t * size + d] = fma(mixed[d], own, merged[t * size + d] * earlier);
        }
    }

    for (int t = 0; t < tiles; t++)
        for (int d = 0; d < size; d++) merged[t * size + d] = merged[t * size + d] / totals[t];
    for (int q = 0; q < block.count; q++) {
        float *result = in.y + ((block.first + q - in.first_row) * in.heads + head) * size;
        const float *lane = lane_of(merged, q);
        for (int d = 0; d < size; d++) result[d] = lane[d * LANES];
    }
}

void attend_all(const PackedRows &in, const QueryBlock *blocks, int64_t count, float scale) {
    parallel_for(count * in.heads, [&](int64_t task) { attend_block(in, blocks[task % count], task / count, scale); });
}

}  // namespace

namespace compiled::ISA {
extern const EncoderOps encoder = {layer_norm, activate, attend_all};
}

}  // namespace draftmesh
