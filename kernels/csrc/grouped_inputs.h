// The inputs of a layer with grouped weights. Each run of a row is rounded to int8 with a scale of
// its own, so a run's sum is an exact integer that no other row can change.
#pragma once

#include "bytes.h"

namespace draftmesh {
namespace {
namespace grouped {

// One run of one row.
struct Rounded {
    int8_t values[RUN];
    float scale;
    // For each group: the sum of its values, and what the codes' zero point adds to its products.
    float sum[2];
    int32_t start[2];
};

INLINE void round_run(const float *x, const Grouping &g, Rounded &to) {
    constexpr int COUNT = RUN / WIDTH;
    const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    Ints tops = {};  // magnitudes have the order of their bits, and NaN comes last
    UNROLLED for (int i = 0; i < COUNT; i++) tops = larger(tops, read<Ints>(x + i * WIDTH) & 0x7fffffff);
    to.scale = __builtin_bit_cast(float, across(tops, larger)) / 127;
    const float inverse = to.scale > 1e-30f ? 1 / to.scale : 0;
    Ints values[COUNT], halves[2] = {};
    UNROLLED for (int i = 0; i < COUNT; i++) {
        // Adding ROUNDER leaves the nearest integer in the low bits.
        values[i] = (Ints)((Words)(read<Floats>(x + i * WIDTH) * inverse + ROUNDER) << 24) >> 24;
        halves[2 * i / COUNT] += values[i];
    }
    store_bytes(to.values, values);
    const auto plus = [](Ints a, Ints b) { return a + b; };
    const int32_t sums[] = {across(g.groups == 1 ? halves[0] + halves[1] : halves[0], plus), across(halves[1], plus)};
    for (int i = 0; i < 2; i++) to.sum[i] = sums[i], to.start[i] = (code_bias(g.has_table ? 8 : g.bits) - g.zero) * sums[i];
    for (int i = 0; starts_in_halves(g.bits) && i < 2; i++) {
        const auto of_pairs = [&](int first) {  // the first or the last two of each quad
            int32_t sum = 0;
            UNROLLED for (int lane = first; lane < WIDTH; lane += 4) sum += halves[i][lane] + halves[i][lane + 1];
            return uint32_t(uint16_t(-g.zero * sum));
        };
        to.start[i] = of_pairs(0) | of_pairs(2) << 16;
    }
}

// Runs [first, end) of the row x go to the same places of `to`.
void round_runs(const float *x, const Matrix &m, int64_t first, int64_t end, Rounded *to) {
    const Grouping g = m.grouping;
    for (int64_t column = first * RUN; column < end * RUN; column += RUN) {
        float gathered[RUN];
        const bool in_place = !g.order && column + RUN <= m.inputs;
        for (int i = 0; !in_place && i < RUN; i++) {
            const int64_t input = g.order ? g.order[column + i] : column + i;
            gathered[i] = 0 <= input && input < m.inputs ? x[input] : 0;
        }
        round_run(in_place ? x + column : gathered, g, to[column / RUN]);
    }
}

}  // namespace grouped
}  // namespace
}  // namespace draftmesh
