// Linear layers whose weights are small integers in groups. Each run of a row's inputs is rounded
// to int8 with a scale of its own, so a run's sum is an exact integer that no other row can change.
// A run of weights is unpacked into registers once, and all rows then pass by it.
#pragma once

#include "amx.h"
#include "bytes.h"
#include "panels.h"
#include "product.h"
#include "threads.h"

namespace draftmesh {
namespace {
namespace grouped {

// Registers of outputs whose codes are held together, and rows whose sums are formed together.
#if defined(__AVX512VNNI__) || defined(__aarch64__)
constexpr int SIDE = 2, MOST_ROWS = 4;
#else
constexpr int SIDE = WIDTH == 16 ? 2 : 1, MOST_ROWS = 1;
#endif
// Rows that one sweep over the weights serves. Their rounded inputs should stay in cache.
constexpr int SWEEP = 64;
constexpr int PREFETCH_BYTES = 4096;

// One run of one row.
struct Rounded {
    int8_t values[RUN];
    float scale;
    // For each group: the sum of its values, and what the codes' zero point adds to its products.
    float sum[2];
    int32_t start[2];
};

INLINE void round_run(const float *x, const Grouping &g, Rounded &to) {
    uint32_t top = 0;  // magnitudes have the order of their bits, and NaN comes last
    _Pragma("GCC unroll 1") for (int i = 0; i < RUN; i++) {
        const uint32_t size = __builtin_bit_cast(uint32_t, x[i]) & 0x7fffffff;
        top = size > top ? size : top;
    }
    to.scale = __builtin_bit_cast(float, top) / 127;
    const float inverse = to.scale > 1e-30f ? 1 / to.scale : 0;
    alignas(64) int8_t values[RUN];
    _Pragma("GCC unroll 1") for (int i = 0; i < RUN; i++)
        values[i] = __builtin_bit_cast(uint32_t, x[i] * inverse + ROUNDER);  // leaves the nearest integer in the low bits
    memcpy(to.values, values, RUN);
    int32_t sums[2] = {};
    for (int half = 0; half < 2; half++)
        _Pragma("GCC unroll 1") for (int i = 0; i < RUN / 2; i++) sums[half] += values[half * RUN / 2 + i];
    if (g.groups == 1) sums[0] += sums[1];
    for (int i = 0; i < 2; i++) to.sum[i] = sums[i], to.start[i] = (CODE_BIAS - g.zero) * sums[i];
}

// Run i goes to to[i * rows].
void round_row(const float *x, const Matrix &m, int rows, Rounded *to) {
    const Grouping &g = m.grouping;
    for (int64_t first = 0; first < g.columns; first += RUN, to += rows) {
        float gathered[RUN];
        const bool in_place = !g.order && first + RUN <= m.inputs;
        for (int i = 0; !in_place && i < RUN; i++) {
            const int64_t input = g.order ? g.order[first + i] : first + i;
            gathered[i] = 0 <= input && input < m.inputs ? x[input] : 0;
        }
        round_run(in_place ? x + first : gathered, g, *to);
    }
}

INLINE Floats read_floats(const char *array, DType type, int n) {
    if (type == DType::float16) return read_widened(reinterpret_cast<const f16 *>(array) + n);
    if (type == DType::bfloat16) return read_widened(reinterpret_cast<const bf16 *>(array) + n);
    return read_widened(reinterpret_cast<const float *>(array) + n);
}

// One run of the weights of SIDE * WIDTH outputs. Codes have at most BITS bits.
template <int BITS, int GROUPS, bool OFFSETS> struct Unpacked {
    Words codes[SIDE][QUADS];
    Floats scales[GROUPS][SIDE], offsets[GROUPS][SIDE];

    // `count(r, v, group)` gives an exact sum of products. Row r's sums are at sums + r * OUTPUTS.
    template <int ROWS, class Count> INLINE void add_counts(const Rounded *x, float *sums, const Count &count) const {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < SIDE; v++) {
                Floats term = __builtin_convertvector(count(r, v, 0), Floats) * scales[0][v];
                if constexpr (GROUPS > 1) term = fma(__builtin_convertvector(count(r, v, 1), Floats), scales[1][v], term);
                if constexpr (OFFSETS)
                    UNROLLED for (int g = 0; g < GROUPS; g++) term = fma(repeat(x[r].sum[g]), offsets[g][v], term);
                float *at = sums + r * OUTPUTS + v * WIDTH;
                term = fma(term, repeat(x[r].scale), read<Floats>(at));
                memcpy(at, &term, sizeof term);
            }
    }

    template <int ROWS> INLINE void add_rows(const Rounded *x, float *sums) const {
        constexpr int EACH = QUADS / GROUPS, AT_ONCE = quads_at_once(BITS) < EACH ? quads_at_once(BITS) : EACH;
        Ints counts[ROWS][SIDE][GROUPS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < SIDE; v++)
                UNROLLED for (int g = 0; g < GROUPS; g++) counts[r][v][g] = Ints{} + x[r].start[g];
        UNROLLED for (int first = 0; first < EACH; first += AT_ONCE)
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int g = 0; g < GROUPS; g++)
                    UNROLLED for (int v = 0, quad = g * EACH + first; v < SIDE; v++)
                        counts[r][v][g] = dot_quads<BITS, AT_ONCE>(codes[v] + quad, x[r].values + 4 * quad, counts[r][v][g]);
        add_counts<ROWS>(x, sums, [&](int r, int v, int g) { return counts[r][v][g]; });
    }

    INLINE void add(const Rounded *x, int rows, float *sums) const {
        constexpr int ROWS = (MOST_ROWS + GROUPS - 1) / GROUPS;
#if defined(__AMX_BF16__)
        for (; GROUPS == 1 && rows >= 2 * AMX_ROWS; rows -= 2 * AMX_ROWS) {
            Words in_memory[SIDE][QUADS];
            Ints counts[2 * AMX_ROWS][SIDE];
            memcpy(in_memory, codes, sizeof codes);
            count_on_amx(in_memory, x->values, sizeof *x, counts);
            for (int r = 0; r < 2 * AMX_ROWS; r++, x++, sums += OUTPUTS)
                add_counts<1>(x, sums, [&](int, int v, int) { return counts[r][v] + x->start[0]; });
        }
#endif
        _Pragma("GCC unroll 1") for (; rows >= ROWS; rows -= ROWS, x += ROWS, sums += ROWS * OUTPUTS) add_rows<ROWS>(x, sums);
        if (ROWS > 2 && rows & 2) add_rows<2>(x, sums), x += 2, sums += 2 * OUTPUTS;
        if (ROWS > 1 && rows & 1) add_rows<1>(x, sums);
    }
};

// x is [runs][rows], and sums is [rows][OUTPUTS].
template <int BITS, bool TABLE, int GROUPS, bool OFFSETS>
void multiply_panel(const Grouping &grouping, const char *at, const Rounded *x, int rows, float *sums) {
    const Grouping g = grouping;
    const Sizes sizes(g);
    const Words table = read_table(g.table);
    for (const char *end = at + sizes.panel; at < end;) {
        const char *header = at, *block_end = at + sizes.block;
        for (at += sizes.header; at < block_end; at += sizes.run, x += rows) {
            // Two lines more than the codes fill, for the headers and the factors.
            UNROLLED for (int line = 0; line < BITS * 4 * OUTPUTS / 64 + 2; line++)
                __builtin_prefetch((const void *)(uintptr_t(at) + PREFETCH_BYTES + 64 * line), 0, 2);
            const auto *factors = reinterpret_cast<const int8_t *>(at);
            _Pragma("GCC unroll 1") for (int first = 0; first < OUTPUTS; first += SIDE * WIDTH) {
                Unpacked<TABLE ? 8 : BITS, GROUPS, OFFSETS> w;
                UNROLLED for (int v = 0; v < SIDE; v++) {
                    const int n = first + v * WIDTH;
                    UNROLLED for (int i = 0; i < GROUPS; i++) {
                        w.scales[i][v] = read_floats(header, g.scale_type, n);
                        if (g.has_factors) w.scales[i][v] *= read_widened(factors + i * OUTPUTS + n);
                        if constexpr (!OFFSETS) continue;
                        w.offsets[i][v] = read_floats(header + sizes.scales, g.offset_type, n);
                        if (g.has_factors) w.offsets[i][v] *= read_widened(factors + (GROUPS + i) * OUTPUTS + n);
                    }
                    const auto word = [&](int i) { return read<Words>(at + sizes.factors + 4 * (i * OUTPUTS + n)); };
                    UNROLLED for (int i = 0; i < QUADS; i++) {
                        const Words codes = quad_of<BITS, Words>(i, word);
                        w.codes[v][i] = TABLE ? look_up(table, codes) : codes;
                    }
                }
                w.add(x, rows, sums + first);
            }
        }
    }
}

using MultiplyPanel = void (*)(const Grouping &, const char *, const Rounded *, int, float *);

// The combinations are those that `has_kernel` allows.
MultiplyPanel kernel_for(const Grouping &g) {
    MultiplyPanel kernel = multiply_panel<4, true, 1, false>;
    if (!g.has_table)
        with_bits(g.bits, [&]<int BITS>() {
            if constexpr (BITS == 2 || BITS == 3 || BITS == 6) kernel = multiply_panel<BITS, false, 2, BITS == 2>;
            else kernel = g.has_offsets ? multiply_panel<BITS, false, 1, true> : multiply_panel<BITS, false, 1, false>;
        });
    return kernel;
}

// Rows that pass by a panel together.
struct Sweep {
    const Matrix *matrix;
    Rounded *inputs;
    int64_t first, rows;
};

}  // namespace grouped

void grouped_linear(const Groups &in, const Product &product) {
    using namespace grouped;
    int64_t count = 0, runs = 0, tallest = 0;
    for (const Group *group = in.groups; group < in.groups + in.count; group++)
        count += ceil_div(group->count, SWEEP), runs += group->count * group->matrix->grouping.columns / RUN;
    auto *sweeps = static_cast<grouped::Sweep *>(scratch(count * sizeof(grouped::Sweep) + runs * sizeof(Rounded)));
    Rounded *inputs = reinterpret_cast<Rounded *>(sweeps + count);
    count = 0;
    for (const Group *group = in.groups; group < in.groups + in.count; group++)
        for (int64_t first = 0; first < group->count; first += SWEEP) {
            const int64_t rows = lesser(SWEEP, group->count - first);
            sweeps[count++] = {group->matrix, inputs, group->first + first, rows};
            inputs += rows * group->matrix->grouping.columns / RUN, tallest = greater(tallest, rows);
        }
    parallel_for(count * tallest, [&](int64_t task) {
        const auto &[m, inputs, first, rows] = sweeps[task / tallest];
        if (const int r = task % tallest; r < rows)
            round_row(product.x + row_at(in, first + r) * m->inputs, *m, rows, inputs + r);
    });

    const int64_t panels = panel_count(*in.groups[0].matrix);
    parallel_for(count * panels, [&](int64_t task) {
        const auto &[m, inputs, first, rows] = sweeps[task / panels];
        const int64_t column = task % panels * OUTPUTS, width = lesser(OUTPUTS, m->outputs - column);
        alignas(64) float sums[SWEEP * OUTPUTS];
        memset(sums, 0, rows * OUTPUTS * sizeof(float));
        for (int r = 0; r < rows; r++) prefetch_results<OUTPUTS>(product, row_at(in, first + r), column);
#if defined(__AMX_BF16__)
        if (rows >= 2 * AMX_ROWS) shape_registers(2 * AMX_ROWS, RUN);
#endif
        kernel_for(m->grouping)(m->grouping, m->data + task % panels * Sizes(m->grouping).panel, inputs, rows, sums);
#if defined(__AMX_BF16__)
        if (rows >= 2 * AMX_ROWS) _tile_release();
#endif
        for (int r = 0; r < rows; r++)
            for (int n = 0; n < width; n += LANES)
                store_result(product, row_at(in, first + r), column + n, load(sums + r * OUTPUTS + n), width - n);
    });
}

}  // namespace
}  // namespace draftmesh
