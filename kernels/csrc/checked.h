// The kernels as Python calls them. All that they trust (shapes, block ids, parents) is checked here.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ops.h"
#include "threads.h"

namespace nb = nanobind;

namespace draftmesh {
namespace {

template <class... Traits> using Array = nb::ndarray<Traits..., nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t, nb::ndim<1>>;
using Row = Array<const float, nb::ndim<1>>;
using Rows = Array<const float, nb::ndim<2>>;
using Output = Array<float, nb::ndim<2>>;
using Heads = Array<const float, nb::ndim<3>>;
using Ids = std::vector<int32_t>;

constexpr int32_t MAX_SLOTS = 1 << 24;

void require(bool condition, const char *message) {
    if (!condition) throw std::invalid_argument(message);
}

template <class A> void require_shape(const A &array, int64_t rows, int64_t columns, const char *name) {
    if (int64_t(array.shape(0)) != rows || int64_t(array.shape(1)) != columns)
        throw std::invalid_argument(std::string(name) + " must have shape [" + std::to_string(rows) +
                                    ", " + std::to_string(columns) + "]");
}

class PackedMatrix {
  public:
    // int8 weights come with a scale for each output. allocate(bytes) returns the memory to pack into.
    PackedMatrix(const Ops &ops, Array<nb::ro, nb::ndim<2>> weight, std::optional<Row> scales,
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

    void linear(Rows x, std::optional<Row> bias, std::optional<Rows> residual, Output y) const {
        const int64_t rows = x.shape(0);
        require_shape(x, rows, matrix.inputs, "x");
        require_shape(y, rows, matrix.outputs, "y");
        if (residual) require_shape(*residual, rows, matrix.outputs, "residual");
        require(!bias || int64_t(bias->size()) == matrix.outputs, "bias must have one value an output");
        nb::gil_scoped_release unlocked;
        const Group all{&matrix, 0, rows};
        ops.linear({&all, nullptr, 1}, x.data(), bias ? bias->data() : nullptr,
                   residual ? residual->data() : nullptr, y.data());
    }

    void embed(const Ids &ids, Output y) const {
        require_shape(y, ids.size(), matrix.inputs, "y");
        for (int32_t id : ids) require(0 <= id && id < matrix.outputs, "token id out of range");
        for (size_t i = 0; i < ids.size(); i++) draftmesh::embed(matrix, ids[i], y.data() + i * matrix.inputs);
    }

  private:
    friend class PackedStack;
    const Ops &ops;
    std::optional<Row> scales;
    Matrix matrix;
    Bytes memory;
};

class PackedStack {
  public:
    explicit PackedStack(std::vector<PackedMatrix> given) : packed(std::move(given)) {
        require(!packed.empty(), "a stack must not be empty");
        const Matrix &first = packed[0].matrix;
        for (const PackedMatrix &each : packed)
            require(&each.ops == &packed[0].ops && each.matrix.dtype == first.dtype &&
                        each.matrix.inputs == first.inputs && each.matrix.outputs == first.outputs,
                    "a stack's matrices must be alike");
    }

    void chosen(Rows x, Array<const int32_t, nb::ndim<1>> which, Output y) const {
        const int64_t rows = which.size(), count = packed.size(), outputs = packed[0].matrix.outputs;
        require_shape(x, rows, packed[0].matrix.inputs, "x");
        require_shape(y, rows, outputs, "y");
        nb::gil_scoped_release unlocked;
        Ids order;
        for (int32_t row = 0; row < rows; row++)
            if (0 <= which(row) && which(row) < count) order.push_back(row);
            else std::fill_n(y.data() + row * outputs, outputs, 0);
        std::ranges::sort(order, {}, [&](int32_t row) { return std::pair(which(row), row); });
        std::vector<Group> groups;
        for (size_t place = 0; place < order.size(); place++) {
            const Matrix *matrix = &packed[which(order[place])].matrix;
            if (groups.empty() || groups.back().matrix != matrix) groups.push_back({matrix, int64_t(place), 0});
            groups.back().count++;
        }
        if (!groups.empty())
            packed[0].ops.linear({groups.data(), order.data(), int(groups.size())}, x.data(), nullptr, nullptr, y.data());
    }

  private:
    std::vector<PackedMatrix> packed;
};

struct PagedCache {
    using Blocks = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;

    PagedCache(const Ops &ops, Blocks memory, int element_bytes, int layers, int heads, int kv_heads,
               int head_dim, int block_size, int latent, int first_slot)
        : ops(ops), memory(memory) {
        require(std::min({layers, heads, kv_heads, head_dim, block_size}) > 0, "sizes must be positive");
        require(heads % kv_heads == 0, "heads must be a multiple of kv_heads");
        require(latent || head_dim % 2 == 0, "head_dim must be even");
        require(latent == 0 || (0 < latent && latent <= head_dim && kv_heads == 1),
                "a latent must lie within the one kv head");
        require(first_slot >= 0, "first_slot must not be negative");
        require(element_bytes == 1 || element_bytes == 2 || element_bytes == 4, "no such element type");
        const int64_t values = int64_t(latent ? 1 : 2) * layers * kv_heads * head_dim * block_size;
        require_shape(memory, memory.shape(0), values * element_bytes, "memory");
        require(memory.stride(1) == 1, "a block's bytes must be contiguous");
        const DType dtype = element_bytes == 1 ? DType::fp8 : element_bytes == 2 ? DType::bfloat16 : DType::float32;
        cache = {reinterpret_cast<char *>(memory.data()), dtype, int64_t(memory.shape(0)), memory.stride(0),
                 layers, heads, kv_heads, head_dim, block_size, latent, first_slot};
    }

    void check(int layer, bool latent) const {
        require(0 <= layer && layer < cache.layers, "layer out of range");
        require(latent == (cache.latent > 0), "the cache is of the other kind");
    }

    void latents(int layer, const Ids &blocks, int start, int end, Output y) const {
        check(layer, true);
        require(0 <= start && start <= end, "slots need 0 <= start <= end");
        check(blocks, end);
        require_shape(y, end - start, cache.head_dim, "y");
        load_latents(cache, blocks.data(), layer, start, end, y.data());
    }

    void check(const Ids &blocks, int64_t slots) const {
        require(slots <= MAX_SLOTS, "too many slots");
        require(slots <= int64_t(blocks.size()) * cache.block_size, "too few blocks for the slots");
        for (int32_t block : blocks) require(0 <= block && block < cache.blocks, "block id out of range");
    }

    void move(const Ids &blocks, int from, int to) const {
        require(std::min(from, to) >= 0, "slots must not be negative");
        check(blocks, int64_t(std::max(from, to)) + 1);
        move_slot(cache, blocks.data(), from, to);
    }

    const Ops &ops;
    Blocks memory;
    Cache cache;
};

class PagedAttention {
  public:
    using Spans = std::vector<std::tuple<Ids, int, int, Ids>>;  // blocks, start, end, parents

    PagedAttention(const PagedCache &paged, Spans given)
        : paged(paged), ops(paged.ops), cache(paged.cache), owned(std::move(given)) {
        for (const auto &[blocks, start, end, parents] : owned) {
            require(cache.first_slot <= start && start < end, "a span needs first_slot <= start < end");
            require(int64_t(parents.size()) < end - cache.first_slot, "a tree needs a trunk");
            for (int i = 0; i < int(parents.size()); i++)
                require(-1 <= parents[i] && parents[i] < i, "a parent must precede its child");
            paged.check(blocks, end);
            const int queries = (end - start) * (cache.heads / cache.kv_heads);
            const int64_t count = ceil_div(queries, ops.tile_rows);
            for (int64_t i = 0; i < count; i++) {
                const int first = queries * i / count;
                tiles.push_back({int(spans.size()), first, int(queries * (i + 1) / count) - first});
            }
            spans.push_back({blocks.data(), parents.data(), rows, start, end, end - int(parents.size())});
            rows += end - start;
        }
    }

    PagedAttention(const PagedAttention &) = delete;  // spans point into `owned`

    void rope_and_store(int layer, Rows qkv, Rows rotations, Output queries) const {
        paged.check(layer, false);
        require_shape(queries, rows, cache.heads * cache.head_dim, "queries");
        require_shape(qkv, rows, (cache.heads + 2 * cache.kv_heads) * cache.head_dim, "qkv");
        require_shape(rotations, rows, cache.head_dim, "rotations");
        nb::gil_scoped_release unlocked;
        draftmesh::rope_and_store(cache, batch(), layer, qkv.data(), rotations.data(), queries.data());
    }

    void store_latents(int layer, Rows keys) const {
        paged.check(layer, true);
        require_shape(keys, rows, cache.head_dim, "keys");
        draftmesh::store_latents(cache, batch(), layer, keys.data());
    }

    void attend(int layer, Rows queries, float scale, std::optional<int> window, Output y) const {
        paged.check(layer, cache.latent && !window);
        require_shape(queries, rows, cache.heads * cache.head_dim, "queries");
        require_shape(y, rows, cache.heads * (cache.latent ? cache.latent : cache.head_dim), "y");
        require(window.value_or(1) > 0 && scale > 0, "window and scale must be positive");
        nb::gil_scoped_release unlocked;
        if (cache.latent) ops.latent_attention(cache, batch(), layer, scale, queries.data(), y.data());
        else ops.attention(cache, batch(), layer, scale, window.value_or(MAX_SLOTS), queries.data(), y.data());
    }

  private:
    Batch batch() const { return {spans.data(), tiles.data(), int(spans.size()), int(tiles.size())}; }

    const PagedCache &paged;
    const Ops &ops;
    Cache cache;
    Spans owned;
    std::vector<Span> spans;
    std::vector<QueryTile> tiles;
    int rows = 0;
};

void checked_rms_norm(const Ops &ops, Rows x, Row weight, float eps, Output y) {
    require_shape(x, x.shape(0), weight.size(), "x");
    require_shape(y, x.shape(0), weight.size(), "y");
    ops.rms_norm(x.data(), x.shape(0), x.shape(1), weight.data(), eps, y.data());
}

void checked_gated_silu(const Ops &ops, Rows x, Output y) {
    require_shape(x, y.shape(0), 2 * y.shape(1), "x");
    ops.gated_silu(x.data(), y.shape(0), y.shape(1), y.data());
}

// queries is [rows, heads, key_dim]; keys and values are [heads, count, their size].
void checked_attend_piece(const Ops &ops, Heads queries, Heads keys, Heads values, float scale, bool causal,
                          Output y, Output lse) {
    const int rows = queries.shape(0), heads = queries.shape(1), count = keys.shape(1);
    require_shape(keys, heads, count, "keys");
    require_shape(values, heads, count, "values");
    require(count > 0 && keys.shape(2) == queries.shape(2), "there must be keys, of the queries' size");
    require_shape(y, rows, heads * values.shape(2), "y");
    require_shape(lse, rows, heads, "lse");
    nb::gil_scoped_release unlocked;
    ops.attend_piece({queries.data(), keys.data(), values.data(), y.data(), lse.data(), rows, count, heads,
                      int(keys.shape(2)), int(values.shape(2)), causal},
                     scale);
}

void checked_route(Rows logits, Row bias, int top_k, int groups, int top_groups, bool sigmoid, bool normalize,
                   float scale, Array<int32_t, nb::ndim<2>> experts, Output weights) {
    const int64_t rows = logits.shape(0), count = bias.size();
    require_shape(logits, rows, count, "logits");
    require(0 < top_groups && top_groups <= groups && count % groups == 0 && 0 < top_k &&
                top_k <= count / groups * top_groups,
            "the open groups must hold top_k experts");
    require_shape(experts, rows, top_k, "experts");
    require_shape(weights, rows, top_k, "weights");
    const Routing routing{int(count), top_k, groups, top_groups, sigmoid, normalize, scale};
    parallel_for(rows, [&](int64_t row) {
        route(routing, &logits(row, 0), bias.data(), &experts(row, 0), &weights(row, 0));
    });
}

void checked_sample(Rows logits, const std::vector<double> &temperatures, const std::vector<uint64_t> &keys,
                  Array<int64_t, nb::ndim<2>> ids, Output scores) {
    const int64_t rows = logits.shape(0), count = ids.shape(1);
    require(0 < count && count <= int64_t(logits.shape(1)), "count must be from 1 to the number of logits");
    require(int64_t(temperatures.size()) == rows && int64_t(keys.size()) == rows,
            "each row needs a temperature and a key");
    for (double temperature : temperatures) require(temperature >= 0, "temperature must not be negative");
    require_shape(ids, rows, count, "ids");
    require_shape(scores, rows, count, "scores");
    parallel_for(rows, [&](int64_t row) {
        sample(&logits(row, 0), logits.shape(1), temperatures[row], keys[row], count, &ids(row, 0), &scores(row, 0));
    });
}

}  // namespace
}  // namespace draftmesh
