// The recurrent layers as Python calls them. Every shape, slot and row that the kernels trust is checked here.
#pragma once

#include <map>
#include <memory>

#include "checked_cache.h"
#include "delta_net.h"

namespace draftmesh {
namespace {

// A span's unsettled rows, which a commit may need after the pass has gone.
struct SavedRows {
    static constexpr int LEAST = 16;  // pages that no row reaches cost nothing

    SavedRows(const StateShape &shape, int rows)
        : capacity(std::max(rows, LEAST)), data(new float[capacity * shape.layers * saved_size(shape)]) {}

    bool suits(int rows) const { return rows <= capacity && capacity <= 4 * std::max(rows, LEAST); }

    int64_t capacity;
    std::unique_ptr<float[]> data;
};

struct StateCache {
    using Slots = Array<float, nb::ndim<2>>;
    using Paths = std::vector<std::tuple<int, Ids>>;  // a slot, and rows

    // Of the last span that named a slot.
    struct Pending {
        std::shared_ptr<SavedRows> saved;
        Ids parents;
        int settled = 0, last = -1;  // the second is the row that the slot has reached
    };

    StateCache(const Ops &ops, Slots memory, int layers, int key_heads, int value_heads, int key_dim, int value_dim,
               int conv_width, bool delta_rule)
        : ops(ops), memory(memory), shape{layers, key_heads, value_heads, key_dim, value_dim, conv_width, delta_rule},
          pending(memory.shape(0)) {
        require(std::min({layers, key_heads, value_heads, key_dim, value_dim, conv_width}) > 0,
                "sizes must be positive");
        require(value_heads % key_heads == 0, "value_heads must be a multiple of key_heads");
        require(int64_t(memory.shape(1)) == layers * layer_size(shape), "memory must have a slot in each row");
    }

    float *slot(int number) const {
        require(0 <= number && number < int64_t(memory.shape(0)), "state slot out of range");
        return memory.data() + number * memory.shape(1);
    }

    void commit(Paths given) {
        std::vector<StatePath> paths;
        std::map<int, int> reached;
        for (auto &[number, rows] : given) {
            float *state = slot(number);
            const Pending &its = pending[number];
            require(reached.emplace(number, its.last).second, "a slot can have only one path");
            for (int32_t &row : rows) {
                require(its.settled <= row && row < int(its.parents.size()) && its.parents[row] == reached[number],
                        "a path must continue from the row that its slot has reached");
                reached[number] = row;
                row -= its.settled;
            }
            if (!rows.empty()) paths.push_back({state, its.saved->data.get(), rows.data(), int(rows.size())});
        }
        for (auto [number, row] : reached) pending[number].last = row;
        nb::gil_scoped_release unlocked;
        ops.delta_net->commit(shape, paths.data(), paths.size());
    }

    const Ops &ops;
    Slots memory;
    StateShape shape;
    std::vector<Pending> pending;
};

struct Recurrence : Prepared {
    using Spans = std::vector<std::tuple<int, bool, int, Ids>>;  // slot, fresh, settled rows, each row's parent

    Recurrence(StateCache &cache, Spans given) : cache(cache), owned(std::move(given)), buffers(owned.size()) {
        std::map<int, bool> settles;  // by slot
        for (const auto &[number, fresh, settled, parents] : owned) {
            const int count = parents.size();
            require(0 <= settled && settled <= count, "a span cannot settle more rows than it has");
            for (int row = 0; row < count; row++)
                require(row < settled ? parents[row] == row - 1 : settled - 1 <= parents[row] && parents[row] < row,
                        "a parent must precede its child, and settled rows must be a trunk");
            float *slot = cache.slot(number);
            const auto [earlier, first] = settles.emplace(number, settled);
            require(first || !(settled || earlier->second), "spans that share a slot must settle no rows");

            StateCache::Pending &pending = cache.pending[number];
            if (count > settled && !(first && pending.saved && pending.saved->suits(count - settled)))
                pending.saved = std::make_shared<SavedRows>(cache.shape, count - settled);
            pending = {pending.saved, parents, settled, settled - 1};
            saved.push_back(pending.saved);

            Ids &its = buffers[spans.size()];
            const int buffer_count = assign_buffers(parents, settled, its);
            spans.push_back({slot, count > settled ? pending.saved->data.get() : nullptr, parents.data(), its.data(),
                             rows, count, settled, buffer_count, fresh});
            rows += count;
        }
    }

    Recurrence(const Recurrence &) = delete;  // spans point into the members

    // A row's last child overwrites its state, so a chain needs one buffer. Returns their count.
    static int assign_buffers(const Ids &parents, int settled, Ids &buffers) {
        Ids last_child(parents.size());
        for (int row = settled; row < int(parents.size()); row++)
            if (parents[row] >= settled) last_child[parents[row]] = row;
        int count = 0;
        for (int row = settled; row < int(parents.size()); row++) {
            const int parent = parents[row];
            buffers.push_back(parent >= settled && last_child[parent] == row ? buffers[parent - settled] : count++);
        }
        return count;
    }

    const StateCache &cache;
    Spans owned;
    std::vector<Ids> buffers;
    std::vector<std::shared_ptr<SavedRows>> saved;
    std::vector<StateSpan> spans;
    int rows = 0;
};

// The shape, once what both kinds of layer take has been checked against it.
const StateShape &checked_shape(const Recurrence *pass, bool delta_rule, int layer, Rows x, Vector convolution,
                                Vector rates, Vector step_bias, Output y) {
    const StateShape &shape = pass->cache.shape;
    require(shape.delta_rule == delta_rule, "the state is of the other kind");
    require(0 <= layer && layer < shape.layers, "layer out of range");
    require_shape(x, pass->rows, input_size(shape), "x");
    require_shape(y, pass->rows, values_size(shape), "y");
    require(convolution.size == shape.conv_width * channels(shape) && rates.size == shape.value_heads &&
                step_bias.size == shape.value_heads,
            "the weights do not fit the state's shape");
    return shape;
}

void checked_delta_net(const Recurrence *pass, int layer, Rows x, Vector convolution, Vector rates, Vector step_bias,
                       Vector norm, float eps, Output y) {
    const StateShape &shape = checked_shape(pass, true, layer, x, convolution, rates, step_bias, y);
    require(norm.size == shape.value_dim, "the weights do not fit the state's shape");
    const DeltaNetWeights weights{convolution.data, rates.data, step_bias.data, norm.data, eps, nullptr, nullptr};
    pass->cache.ops.delta_net->forward(shape, pass->spans.data(), pass->spans.size(), layer, weights, x.data, y.data);
}

void checked_mamba(const Recurrence *pass, int layer, Rows x, Vector convolution, Vector rates, Vector step_bias,
                   Vector bias, Vector skip, Output y) {
    const StateShape &shape = checked_shape(pass, false, layer, x, convolution, rates, step_bias, y);
    require(bias.size == channels(shape) && skip.size == shape.value_heads, "the weights do not fit the state's shape");
    const DeltaNetWeights weights{convolution.data, rates.data, step_bias.data, nullptr, 0, bias.data, skip.data};
    pass->cache.ops.delta_net->forward(shape, pass->spans.data(), pass->spans.size(), layer, weights, x.data, y.data);
}

void checked_sigmoid_gate(const Ops *ops, Rows x, Rows gates, Output y) {
    require_shape(y, x.count, x.width, "y");
    require_shape(gates, x.count, gates.width == 1 ? 1 : x.width, "gates");
    ops->delta_net->sigmoid_gate(x.data, gates.data, x.count, x.width, gates.width == 1, y.data);
}

}  // namespace
}  // namespace draftmesh
