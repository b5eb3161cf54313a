// Linear layers whose weights are small integers in groups: the rounding of their inputs, and then a
// task for each bundle of panels and each sweep of rows.
#pragma once

#include "grouped_tile.h"
#include "product.h"
#include "threads.h"

namespace draftmesh {
namespace {
namespace grouped {

// Rows that pass by a panel together. It is whole tiles of any height.
constexpr int SWEEP = 120;
// Rounding fewer runs than this takes less time than handing them to another thread.
constexpr int RUNS_IN_TASK = 128;

struct Sweep {
    const Matrix *matrix;
    int64_t first, rows;
};

}  // namespace grouped

// The matrices have one Grouping, so an input row is rounded once, however many of them it meets.
void grouped_linear(const Groups &in, const Product &product) {
    using namespace grouped;
    const Matrix &shape = *in.groups[0].matrix;
    const Sizes sizes(shape.grouping);
    const int64_t runs = shape.grouping.columns / RUN, rows = rows_of(in), panels = panel_count(shape);
    const int64_t stride = runs | 1;  // or the rows of a tile would crowd into a few cache sets
    int64_t inputs = 0, count = 0, tallest = 1;
    for (int64_t i = 0; i < rows; i++) inputs = greater(inputs, input_at(in, i) + 1);

    const int64_t most = lesser(rows, inputs);
    auto *sweeps = static_cast<grouped::Sweep *>(
        scratch(rows * (sizeof(grouped::Sweep) + sizeof(Rounded *)) + inputs * sizeof(Rounded *) + most * (sizeof(int64_t) + stride * sizeof(Rounded))));
    Rounded **of_row = reinterpret_cast<Rounded **>(sweeps + rows), **of_input = of_row + rows;
    int64_t *used = reinterpret_cast<int64_t *>(of_input + inputs), used_count = 0;
    Rounded *rounded = reinterpret_cast<Rounded *>(used + most);
    memset(of_input, 0, inputs * sizeof *of_input);
    for (int64_t i = 0; i < rows; i++) {
        const int64_t input = input_at(in, i);
        if (!of_input[input]) of_input[input] = rounded + used_count * stride, used[used_count++] = input;
        of_row[i] = of_input[input];
    }
    const int64_t all_runs = used_count * runs, pieces = greater(1, all_runs / RUNS_IN_TASK);
    parallel_for(pieces, [&](int64_t piece) {
        const int64_t first = all_runs * piece / pieces, end = all_runs * (piece + 1) / pieces;
        for (int64_t i = first / runs; i * runs < end; i++)
            round_runs(product.x + used[i] * shape.inputs, shape, greater(0, first - i * runs), lesser(runs, end - i * runs),
                       rounded + i * stride);
    });

    for (const Group *group = in.groups; group < in.groups + in.count; group++)
        for (int64_t first = 0, length; first < group->count; first += length) {
            // A short last sweep would be bound by memory, so the last two are made even.
            const int64_t left = group->count - first;
            length = left <= SWEEP ? left : left < 3 * SWEEP / 2 ? SWEEP / 2 : SWEEP;
            sweeps[count++] = {group->matrix, group->first + first, length};
            tallest = greater(tallest, length);
        }
    const MultiplyBundle multiply = kernel_for(shape.grouping);
    const Bundles bundles(count, panels, SWEEP / tallest);
    parallel_for(bundles.size(), [&](int64_t task) {
        const Bundle bundle = bundles.at(task);
        Streams streams(bundle, bundles.after(task), sizes.panel, [&](int sweep, int64_t panel) { return sweeps[sweep].matrix->data + panel * sizes.panel; });
        const auto [_, first, height] = sweeps[bundle.sweep];
        Floats sums[SWEEP][VECTORS];
        for (uint32_t i = 0; i < bundle.count; i++)
            for (int r = 0; r < height; r++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[i * height + r][v] = Floats{};
                prefetch_results<OUTPUTS>(product, row_at(in, first + r), bundle.panel(i) * OUTPUTS);
            }
#if defined(__AMX_BF16__)
        if (height >= 2 * AMX_ROWS) shape_registers(2 * AMX_ROWS, RUN);
#endif
        multiply(shape.grouping, sizes, {streams, int(bundle.count), of_row + first, int(height), sums});
#if defined(__AMX_BF16__)
        if (height >= 2 * AMX_ROWS) _tile_release();
#endif
        for (uint32_t i = 0; i < bundle.count; i++) {
            const int64_t column = bundle.panel(i) * OUTPUTS, width = lesser(OUTPUTS, shape.outputs - column);
            for (int r = 0; r < height; r++)
                for (int n = 0; n < width; n += LANES)
                    store_result(product, row_at(in, first + r), column + n, read<Vec>(sums[i * height + r] + n / WIDTH), width - n);
        }
    });
}

}  // namespace
}  // namespace draftmesh
