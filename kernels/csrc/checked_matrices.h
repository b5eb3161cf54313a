// Linear layers as Python calls them. Every shape and id that the kernels trust is checked here.
#pragma once

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "ops.h"

namespace draftmesh {
namespace {

struct PackedMatrix {
    using Bytes = Array<uint8_t, nb::ndim<1>>;
    using Scales = Array<const float, nb::ndim<1>>;

    // int8 weights come with a scale for each output. allocate(bytes) returns the memory to pack into.
    PackedMatrix(const Ops &ops, Array<nb::ro, nb::ndim<2>> weight, std::optional<Scales> scales,
                 nb::callable allocate)
        : ops(ops), scales(scales) {
        const nb::dlpack::dtype bfloat16{uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
        const DType dtype = scales ? DType::int8 : weight.dtype() == bfloat16 ? DType::bfloat16 : DType::float32;
        if (scales)
            require(weight.dtype() == nb::dtype<int8_t>() && scales->size() == weight.shape(0),
                    "scales must be one for each output of int8 weights");
        else
            require(dtype == DType::bfloat16 || weight.dtype() == nb::dtype<float>(),
                    "weights must be bfloat16 or float32");
        require(weight.size() > 0, "weights must not be empty");
        matrix = {nullptr, dtype, int64_t(weight.shape(0)), int64_t(weight.shape(1)), ops.panel_width,
                  scales ? scales->data() : nullptr};
        memory = nb::cast<Bytes>(allocate(packed_bytes(matrix)), false);
        require(int64_t(memory.size()) >= packed_bytes(matrix), "too little memory for the weights");
        matrix.data = memory.data();
        nb::gil_scoped_release unlocked;
        pack(matrix, weight.data());
    }

    const Ops &ops;
    std::optional<Scales> scales;
    Matrix matrix;
    Bytes memory;
};

void checked_linear(const PackedMatrix *packed, Rows x, std::optional<Vector> bias, std::optional<Rows> residual,
                    Output y) {
    const Matrix &matrix = packed->matrix;
    require_shape(x, x.count, matrix.inputs, "x");
    require_shape(y, x.count, matrix.outputs, "y");
    if (residual) require_shape(*residual, x.count, matrix.outputs, "residual");
    require(!bias || bias->size == matrix.outputs, "bias must have one value an output");
    const Group all{&matrix, 0, x.count};
    packed->ops.linear({&all, nullptr, 1}, x.data, bias ? bias->data : nullptr, residual ? residual->data : nullptr,
                       y.data);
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
        for (const PackedMatrix &each : packed)
            require(&each.ops == &packed[0].ops && each.matrix.dtype == first.dtype &&
                        each.matrix.inputs == first.inputs && each.matrix.outputs == first.outputs,
                    "a stack's matrices must be alike");
    }

    std::vector<PackedMatrix> packed;
};

// Row i goes through matrix which[i], or gives zeros if there is none. Rows of one matrix go together.
void checked_chosen(const PackedStack *stack, Rows x, RowsOf<const int32_t> chosen, Output y) {
    const std::vector<PackedMatrix> &packed = stack->packed;
    const int32_t *which = chosen.data;
    const int64_t rows = chosen.count * chosen.width, count = packed.size();
    require_shape(x, rows, packed[0].matrix.inputs, "x");
    require_shape(y, rows, packed[0].matrix.outputs, "y");
    std::vector<int32_t> order;
    for (int32_t row = 0; row < rows; row++)
        if (0 <= which[row] && which[row] < count) order.push_back(row);
        else std::fill_n(y[row], y.width, 0);
    std::ranges::sort(order, {}, [&](int32_t row) { return std::pair(which[row], row); });
    std::vector<Group> groups;
    for (size_t i = 0; i < order.size(); i++) {
        const Matrix *matrix = &packed[which[order[i]]].matrix;
        if (groups.empty() || groups.back().matrix != matrix) groups.push_back({matrix, int64_t(i), 0});
        groups.back().count++;
    }
    if (!groups.empty())
        packed[0].ops.linear({groups.data(), order.data(), int(groups.size())}, x.data, nullptr, nullptr, y.data);
}

}  // namespace
}  // namespace draftmesh
