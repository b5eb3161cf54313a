// Linear layers as Python calls them. Every shape and id that the kernels trust is checked here.
#pragma once

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "checked_weights.h"

namespace draftmesh {
namespace {

// The matrix gives y's columns from `first` on. The bias and the residual are as wide as y.
void checked_linear(const PackedMatrix *packed, Rows x, std::optional<Vector> bias, std::optional<Rows> residual,
                    int64_t first, Output y) {
    const Matrix &matrix = packed->matrix;
    require_shape(x, x.count, matrix.inputs, "x");
    require_shape(y, x.count, greater(y.width, first + matrix.outputs), "y");
    if (residual) require_shape(*residual, x.count, y.width, "residual");
    require(first >= 0 && (!bias || bias->size == y.width), "bias must have one value an output");
    const Group all{&matrix, 0, x.count};
    if (x.count)
        packed->ops->linear({&all, nullptr, 1}, {x.data, bias ? bias->data + first : nullptr,
                                                 residual ? residual->data + first : nullptr, y.data + first, y.width});
}

void checked_embed(const PackedMatrix *packed, std::vector<int32_t> ids, Output y) {
    const Matrix &matrix = packed->matrix;
    require_shape(y, ids.size(), matrix.inputs, "y");
    for (int32_t id : ids) require(0 <= id && id < matrix.outputs, "token id out of range");
    for (size_t i = 0; i < ids.size(); i++) embed(matrix, ids[i], y[i]);
}

struct PackedStack {
    explicit PackedStack(std::vector<PackedMatrix> given) : packed(std::move(given)) {
        require(!packed.empty(), "a stack must not be empty");
        const Matrix &first = packed[0].matrix;
        const auto kind = [](const Matrix &m) { return m.dtype == DType::bf16_in_12_bits ? DType::bfloat16 : m.dtype; };
        for (const PackedMatrix &each : packed)
            require(each.ops == packed[0].ops && kind(each.matrix) == kind(first) &&
                        each.matrix.inputs == first.inputs && each.matrix.outputs == first.outputs,
                    "a stack's matrices must be alike");
        one_grouping = std::ranges::all_of(packed, [&](const PackedMatrix &each) { return each.matrix.grouping == first.grouping; });
    }

    std::vector<PackedMatrix> packed;
    bool one_grouping;
};

// Row i goes through matrix which[i], or gives zeros if there is none. Rows of one matrix go together.
// x may instead have one row for each row of `which`, which goes through all of that row's matrices.
void checked_chosen(const PackedStack *stack, Rows x, RowsOf<const int32_t> chosen, int64_t first, Output y) {
    const std::vector<PackedMatrix> &packed = stack->packed;
    const int32_t *which = chosen.data;
    const int64_t rows = chosen.count * chosen.width, count = packed.size();
    const int results_of_input = x.count == rows ? 1 : chosen.width;
    require_shape(x, x.count == rows ? rows : chosen.count, packed[0].matrix.inputs, "x");
    const int64_t outputs = packed[0].matrix.outputs;
    require(first >= 0, "first must not be negative");
    require_shape(y, rows, greater(y.width, first + outputs), "y");
    std::vector<int32_t> order;
    for (int32_t row = 0; row < rows; row++)
        if (0 <= which[row] && which[row] < count) order.push_back(row);
        else std::fill_n(y[row] + first, outputs, 0);
    std::ranges::sort(order, {}, [&](int32_t row) { return std::pair(which[row], row); });
    std::vector<Group> groups;
    for (size_t i = 0; i < order.size(); i++) {
        const Matrix *matrix = &packed[which[order[i]]].matrix;
        if (groups.empty() || groups.back().matrix != matrix) groups.push_back({matrix, int64_t(i), 0});
        groups.back().count++;
    }
    const Product product{x.data, nullptr, nullptr, y.data + first, y.width};
    if (!stack->one_grouping)
        for (const Group &group : groups) {
            const Group alone{group.matrix, 0, group.count};
            packed[0].ops->linear({&alone, &order[group.first], 1, results_of_input}, product);
        }
    else if (!groups.empty()) packed[0].ops->linear({groups.data(), order.data(), int(groups.size()), results_of_input}, product);
}

}  // namespace
}  // namespace draftmesh
