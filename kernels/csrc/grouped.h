// Linear layers whose weights are small integers in groups. Each run of a row's inputs is rounded
// to int8 with a scale of its own, so a run's sum is an exact integer that no other row can change.
// A run of weights is unpacked once, and all rows then pass by it.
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
// With AVX2 the sums need the registers, so the codes wait in memory.
#if defined(__AVX512VNNI__) || defined(__aarch64__)
constexpr int SIDE = 2, MOST_ROWS = 4, IN_MEMORY = false;
#elif defined(__AVX2__)
constexpr int SIDE = OUTPUTS / WIDTH, MOST_ROWS = 2, IN_MEMORY = true;
#else
constexpr int SIDE = 1, MOST_ROWS = 1, IN_MEMORY = false;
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

// A block's scales or offsets.
struct Header {
    INLINE Header(const char *array, DType type) {
        const auto read_all = [&](const auto *from) {
            UNROLLED for (int v = 0; v < OUTPUTS / WIDTH; v++) values[v] = read_widened(from + v * WIDTH);
        };
        if (type == DType::float16) read_all(reinterpret_cast<const f16 *>(array));
        else if (type == DType::bfloat16) read_all(reinterpret_cast<const bf16 *>(array));
        else read_all(reinterpret_cast<const float *>(array));
    }

    // For SIDE registers of outputs from `first` on. `factors` is [GROUPS][OUTPUTS], or null.
    template <int GROUPS> INLINE void times(const int8_t *factors, int first, Floats (&to)[GROUPS][SIDE]) const {
        UNROLLED for (int g = 0; g < GROUPS; g++)
            UNROLLED for (int v = 0; v < SIDE; v++) {
                to[g][v] = values[first / WIDTH + v];
                if (factors) to[g][v] *= read_widened(factors + g * OUTPUTS + first + v * WIDTH);
            }
    }

    Floats values[OUTPUTS / WIDTH];
};

// One run of the weights of SIDE * WIDTH outputs. Codes have at most BITS bits.
template <int BITS, int GROUPS, bool OFFSETS> struct Unpacked {
    static constexpr int SLICES = slices_of(BITS), EACH = QUADS / GROUPS;
    static constexpr int AT_ONCE = quads_at_once(BITS) < EACH ? quads_at_once(BITS) : EACH;

    Words codes[SLICES][SIDE][QUADS];
    Floats scales[GROUPS][SIDE], offsets[GROUPS][SIDE];

    // Codes with offsets have no zero point; see has_kernel.
    static INLINE Ints start(const Rounded &x, int group) { return Ints{} + (OFFSETS && !CODE_BIAS ? 0 : x.start[group]); }

    // `terms` are a row's counts times their scales.
    INLINE void add_terms(const Rounded &x, const Floats (&terms)[SIDE], float *sums) const {
        const Floats scale = repeat(x.scale), inputs[] = {repeat(x.sum[0]), repeat(x.sum[1])};
        UNROLLED for (int v = 0; v < SIDE; v++) {
            Floats term = terms[v];
            if constexpr (OFFSETS)
                UNROLLED for (int g = 0; g < GROUPS; g++) term = fma(inputs[g], offsets[g][v], term);
            term = fma(term, scale, read<Floats>(sums + v * WIDTH));
            memcpy(sums + v * WIDTH, &term, sizeof term);
        }
    }

    // The tile's ROWS * SIDE sums advance together, so that none waits for its last addition.
    template <int ROWS, class Codes> INLINE void add_rows(const Codes &codes_of, const Rounded *x, float *sums) const {
        Floats terms[ROWS][SIDE];
        UNROLLED for (int g = 0; g < GROUPS; g++) {
            Dot dots[ROWS][SIDE];
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < SIDE; v++) dots[r][v] = {start(x[r], g)};
            UNROLLED for (int slice = 0; slice < SLICES; slice++)
                UNROLLED for (int quad = g * EACH; quad < (g + 1) * EACH; quad++) {
                    Words inputs[ROWS];
                    UNROLLED for (int r = 0; r < ROWS; r++) inputs[r] = Words{} + read<uint32_t>(x[r].values + 4 * quad);
                    UNROLLED for (int v = 0; v < SIDE; v++) {
                        const Words codes = codes_of(slice, v, quad);
                        UNROLLED for (int r = 0; r < ROWS; r++) {
                            dots[r][v].add(codes, inputs[r]);
                            if ((quad + 1) % AT_ONCE == 0) dots[r][v] = {dots[r][v].total(slice)};
                        }
                    }
                    if constexpr (SLICES > 1) asm("" : "+r"(x));  // reload the inputs rather than spill them
                }
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < SIDE; v++) {
                    const Floats count = __builtin_convertvector(dots[r][v].count, Floats);
                    terms[r][v] = g ? fma(count, scales[g][v], terms[r][v]) : count * scales[g][v];
                }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) add_terms(x[r], terms[r], sums + r * OUTPUTS);
    }

    // `read_quad(v, quad)` gives whole codes. Row r's sums are at sums + r * OUTPUTS.
    template <class Read> INLINE void add(const Read &read_quad, const Rounded *x, int rows, float *sums) {
        constexpr int ROWS = IN_MEMORY ? MOST_ROWS : (MOST_ROWS + GROUPS - 1) / GROUPS;
        const auto unpack = [&](int slice, int v, int quad) __attribute__((always_inline)) {
            return codes[slice][v][quad] = SLICES > 1 ? read_quad(v, quad) >> 4 * slice & 0x0f0f0f0f : read_quad(v, quad);
        };
        const auto unpacked = [&](int slice, int v, int quad) __attribute__((always_inline)) { return codes[slice][v][quad]; };
        if constexpr (IN_MEMORY) {
            // The first rows take each quad on its way to memory, and leave whole tiles.
            const int first = 2 - rows % 2;
            asm volatile("" : "+m"(scales), "+m"(offsets));
            first == 1 ? add_rows<1>(unpack, x, sums) : add_rows<2>(unpack, x, sums);
            rows -= first, x += first, sums += first * OUTPUTS;
        } else
            UNROLLED for (int v = 0; v < SIDE; v++)
                UNROLLED for (int quad = 0; quad < QUADS; quad++)
                    UNROLLED for (int slice = 0; slice < SLICES; slice++) unpack(slice, v, quad);
#if defined(__AMX_BF16__)
        for (; GROUPS == 1 && rows >= 2 * AMX_ROWS; rows -= 2 * AMX_ROWS) {
            Words in_memory[SIDE][QUADS];
            Ints counts[2 * AMX_ROWS][SIDE];
            memcpy(in_memory, codes, sizeof codes);
            count_on_amx(in_memory, x->values, sizeof *x, counts);
            for (int r = 0; r < 2 * AMX_ROWS; r++, x++, sums += OUTPUTS) {
                Floats terms[SIDE];
                UNROLLED for (int v = 0; v < SIDE; v++)
                    terms[v] = __builtin_convertvector(counts[r][v] + start(*x, 0), Floats) * scales[0][v];
                add_terms(*x, terms, sums);
            }
        }
#endif
        _Pragma("GCC unroll 1") for (; rows >= ROWS; rows -= ROWS, x += ROWS, sums += ROWS * OUTPUTS) {
            if constexpr (IN_MEMORY) asm volatile("" : "+m"(*this));  // or GCC copies it to spare registers, and spills those
            add_rows<ROWS>(unpacked, x, sums);
        }
        if constexpr (IN_MEMORY) return;
        if (ROWS > 2 && rows & 2) add_rows<2>(unpacked, x, sums), x += 2, sums += 2 * OUTPUTS;
        if (ROWS > 1 && rows & 1) add_rows<1>(unpacked, x, sums);
    }
};

// x is [runs][rows], and sums is [rows][OUTPUTS].
template <int BITS, bool TABLE, int GROUPS, bool OFFSETS>
void multiply_panel(const Grouping &grouping, const char *at, const Rounded *x, int rows, float *sums) {
    const Grouping g = grouping;
    const Sizes sizes(g);
    const Words table = read_table(g.table);
    for (const char *end = at + sizes.panel; at < end;) {
        const char *block_end = at + sizes.block;
        const Header scales(at, g.scale_type), offsets = OFFSETS ? Header(at + sizes.scales, g.offset_type) : scales;
        for (at += sizes.header; at < block_end; at += sizes.run, x += rows) {
            // Two lines more than the codes fill, for the headers and the factors.
            UNROLLED for (int line = 0; line < BITS * 4 * OUTPUTS / 64 + 2; line++)
                __builtin_prefetch((const void *)(uintptr_t(at) + PREFETCH_BYTES + 64 * line), 0, 2);
            const auto *factors = reinterpret_cast<const int8_t *>(at);
            _Pragma("GCC unroll 1") for (int first = 0; first < OUTPUTS; first += SIDE * WIDTH) {
                Unpacked<TABLE ? 8 : BITS, GROUPS, OFFSETS> w;
                scales.times(g.has_factors ? factors : nullptr, first, w.scales);
                if constexpr (OFFSETS) offsets.times(g.has_factors ? factors + GROUPS * OUTPUTS : nullptr, first, w.offsets);
                const char *words = at + sizes.factors + 4 * first;
                const auto read_quad = [&](int v, int quad) __attribute__((always_inline)) {
                    const Words codes = quad_of<BITS, Words>(quad, [&](int i) { return read<Words>(words + 4 * (i * OUTPUTS + v * WIDTH)); });
                    return TABLE ? look_up(table, codes) : codes;
                };
                w.add(read_quad, x, rows, sums + first);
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
