// Weights as Python hands them over to be packed. Every size that the packers trust is checked here.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <set>

#include "arrays.h"
#include "pack.h"
#include "panels.h"

namespace draftmesh {
namespace {

template <class T> using Table = Array<const T, nb::ndim<2>>;
using AnyTable = Array<nb::ro, nb::ndim<2>>;

struct PackedMatrix {
    // Calls pack(allocate) without the GIL. Python's allocate(bytes) returns the memory to pack into.
    template <class Pack> void fill(nb::callable allocate, Pack pack) {
        require(matrix.outputs > 0 && matrix.inputs > 0, "weights must not be empty");
        nb::gil_scoped_release unlocked;
        pack([&](int64_t bytes) {
            nb::gil_scoped_acquire locked;
            memory = nb::cast<decltype(memory)>(allocate(bytes), false);
            require(int64_t(memory.size()) >= bytes, "too little memory for the weights");
            return reinterpret_cast<char *>(memory.data());
        });
    }

    // Returns a copy that lives as long as any copy of this matrix.
    template <class T> const T *keep(std::vector<T> values) {
        const auto shared = std::make_shared<std::vector<T>>(std::move(values));
        kept = shared;
        return shared->data();
    }

    const Ops *ops;
    Matrix matrix;
    Array<uint8_t, nb::ndim<1>> memory{};
    std::shared_ptr<void> kept{};
};

template <class Weight> PackedMatrix like(const Ops &ops, const Weight &weight, DType dtype) {
    return {&ops, {nullptr, dtype, int64_t(weight.shape(0)), int64_t(weight.shape(1)), ops.panel_width}};
}

DType float_type(const AnyTable &array) {
    using nb::dlpack::dtype_code;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(dtype_code::Bfloat), 16, 1}) return DType::bfloat16;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(dtype_code::Float), 16, 1}) return DType::float16;
    require(array.dtype() == nb::dtype<float>(), "weights and scales must be float16, bfloat16 or float32");
    return DType::float32;
}

template <class T> bool has_shape(const T &array, int64_t rows, int64_t columns) {
    return int64_t(array.shape(0)) == rows && int64_t(array.shape(1)) == columns;
}

PackedMatrix packed_floats(const Ops &ops, nb::callable allocate, AnyTable weight, bool may_compress) {
    PackedMatrix packed = like(ops, weight, float_type(weight));
    packed.fill(allocate, [&](const Allocate &allocate) {
        if (may_compress && ops.reads_12_bits && packed.matrix.dtype == DType::bfloat16)
            pack_in_12_bits(packed.matrix, static_cast<const bf16 *>(weight.data()), allocate);
        else pack_plain(packed.matrix, weight.data(), nullptr, allocate);
    });
    return packed;
}

PackedMatrix packed_int8(const Ops &ops, nb::callable allocate, Table<int8_t> weight, Table<float> scales) {
    PackedMatrix packed = like(ops, weight, DType::int8);
    require(has_shape(scales, weight.shape(0), 1), "int8 weights must have one scale for each output");
    packed.matrix.scales = packed.keep(std::vector(scales.data(), scales.data() + scales.size()));
    packed.fill(allocate, [&](const Allocate &allocate) { pack_plain(packed.matrix, weight.data(), nullptr, allocate); });
    return packed;
}

PackedMatrix packed_fp8(const Ops &ops, nb::callable allocate, Table<uint8_t> weight, Table<float> scales, uint32_t block) {
    PackedMatrix packed = like(ops, weight, DType::fp8);
    require(std::has_single_bit(block) && 1 < block && block <= 1 << 20, "an fp8 block must be a power of two");
    require(has_shape(scales, weight.shape(0), ceil_div(weight.shape(1), block)), "fp8 weights must have a scale for each block");
    packed.matrix.scale_shift = std::countr_zero(block);
    packed.fill(allocate, [&](const Allocate &allocate) { pack_plain(packed.matrix, weight.data(), scales.data(), allocate); });
    return packed;
}

// Equal codebooks are held once, so that a layer's experts have one Grouping. Call with the GIL.
Codebook shared_codebook(int span, int high_bits, const std::vector<uint32_t> &words) {
    static std::set<std::vector<uint32_t>> held;
    require((span == 4 || span == 8) && 0 <= high_bits && high_bits <= 4, "there is no kernel for this codebook");
    require(!high_bits || (8 % high_bits == 0 && RUN / span * high_bits % 8 == 0), "a run's indices must be whole bytes");
    require(words.size() == 256u << high_bits, "a codebook must have a word for each index");
    return {held.insert(words).first->data(), span, high_bits};
}

// Has the system back the memory now. It changes no byte, so another thread may be writing there.
void page_in(Array<uint8_t, nb::ndim<1>> memory) {
    nb::gil_scoped_release unlocked;
    for (size_t at = 0; at < memory.size(); at += 4096) {
        uint8_t zero = 0;  // an `or` of 0 could be compiled as a load
        __atomic_compare_exchange_n(memory.data() + at, &zero, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
}

// Each field is its bytes, its width and its run.
PackedMatrix packed_grouped(const Ops &ops, nb::callable allocate, int64_t inputs, int bits, int zero,
                            std::vector<uint8_t> table, std::vector<int32_t> order,
                            std::vector<std::tuple<Table<uint8_t>, int, int>> fields, AnyTable scales,
                            std::optional<AnyTable> offsets, std::optional<Table<int8_t>> scale_factors,
                            std::optional<Table<int8_t>> offset_factors, bool fp8_factors,
                            std::optional<std::tuple<int, int, std::vector<uint32_t>>> codebook,
                            std::optional<Table<uint8_t>> indices) {
    const int64_t outputs = scales.shape(0), blocks = scales.shape(1);
    PackedMatrix packed{&ops, {nullptr, DType::grouped, outputs, inputs, grouped::OUTPUTS}};
    Grouping &g = packed.matrix.grouping;
    GroupedSource source{{}, static_cast<const char *>(scales.data())};
    require(codebook.has_value() == indices.has_value(), "a codebook needs indices");
    if (codebook) {
        g.codebook = std::apply(shared_codebook, *codebook), source.indices = indices->data();
        const int run_bytes = grouped::index_bytes(g.codebook);
        g.columns = indices->shape(1) / run_bytes * RUN;
        require(has_shape(*indices, outputs, g.columns / RUN * run_bytes), "indices must be whole runs");
    }
    int all_widths = 0;
    for (const auto &[bytes, width, run] : fields) {
        require(width > 0 && 8 % width == 0 && run > 0 && bytes.shape(1) % run == 0, "a field must be whole runs");
        if (source.fields.empty() && !codebook) g.columns = bytes.shape(1) * 8 / width;
        require(has_shape(bytes, outputs, g.columns * width / 8), "each field must have all the codes");
        source.fields.push_back({bytes.data(), width, run});
        all_widths += width;
    }
    require(all_widths <= 8 && 0 <= zero && zero < 256, "codes must fit a byte");
    require(blocks > 0 && g.columns > 0 && g.columns % (blocks * RUN) == 0, "blocks must be whole runs of 32");
    g.bits = codebook ? all_widths : bits, g.fp8_factors = fp8_factors;
    g.zero = zero, g.block = g.columns / blocks, g.groups = 1, g.scale_type = float_type(scales);
    if ((g.has_offsets = offsets.has_value())) {
        require(has_shape(*offsets, outputs, blocks), "offsets must be as many as scales");
        g.offset_type = float_type(*offsets), source.offsets = static_cast<const char *>(offsets->data());
    }
    if ((g.has_factors = scale_factors.has_value())) {
        g.groups = scale_factors->shape(1) * RUN / g.columns, source.scale_factors = scale_factors->data();
        require(has_shape(*scale_factors, outputs, g.columns / RUN * g.groups), "each group must have a factor");
    }
    require(offset_factors.has_value() == (g.has_factors && g.has_offsets), "offsets have factors if scales do");
    if (offset_factors) {
        require(has_shape(*offset_factors, outputs, scale_factors->shape(1)), "each group must have a factor");
        source.offset_factors = offset_factors->data();
    }
    g.has_table = !table.empty();
    require(!g.has_table || table.size() == sizeof g.table, "a table must have 16 codes");
    std::ranges::copy(table, g.table);
    require(grouped::has_kernel(g), "there is no kernel for these bits and groups");
    require(order.empty() ? inputs <= g.columns : int64_t(order.size()) == g.columns, "each input must have a column");
    if (!order.empty()) g.order = packed.keep(std::move(order));
    packed.fill(allocate, [&](const Allocate &allocate) { pack_grouped(packed.matrix, source, allocate); });
    return packed;
}

}  // namespace
}  // namespace draftmesh
