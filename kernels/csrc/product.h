// The rows that a linear layer reads and writes, whatever its weights are.
#pragma once

#include "threads.h"
#include "vec.h"

namespace draftmesh {
namespace {

INLINE int64_t row_at(const Groups &in, int64_t i) { return in.order ? in.order[i] : i; }
INLINE int64_t input_at(const Groups &in, int64_t i) { return uint32_t(row_at(in, i)) / uint32_t(in.results_of_input); }
INLINE int64_t rows_of(const Groups &in) { return in.groups[in.count - 1].first + in.groups[in.count - 1].count; }

struct PanelTask {
    uint32_t sweep, panel;
};

// The order of a linear layer's tasks. Each NUMA node's threads packed one range of every matrix's
// panels, which is then in its memory. So all sweeps of that range come together, and fall to those threads.
class PanelTasks {
  public:
    PanelTasks(uint32_t sweeps, uint32_t panels) : sweeps(sweeps), panels(panels), nodes(numa_nodes()) {}

    PanelTask at(uint32_t task) const {
        if (nodes == 1) return {task / panels, task % panels};
        const uint32_t node = ((task / sweeps + 1) * nodes - 1) / panels;
        const uint32_t first = panels * node / nodes, count = panels * (node + 1) / nodes - first;
        return {(task - first * sweeps) / count, first + (task - first * sweeps) % count};
    }

    // The next one in most cases, and always one that exists.
    PanelTask after(PanelTask task) const {
        if (task.panel + 1 < panels) return {task.sweep, task.panel + 1};
        return task.sweep + 1 < sweeps ? PanelTask{task.sweep + 1, panels * (nodes - 1) / nodes} : task;
    }

  private:
    uint32_t sweeps, panels, nodes;
};

template <int COUNT> INLINE void prefetch_floats(const float *first) {
    UNROLLED for (int i = 0; i < COUNT / LANES; i++) __builtin_prefetch((const void *)(uintptr_t(first) + 64 * i), 0, 2);
}

template <int COUNT> INLINE void prefetch_results(const Product &product, int64_t row, int64_t column) {
    prefetch_floats<COUNT>(product.y + row * product.stride + column);
    if (product.residual) prefetch_floats<COUNT>(product.residual + row * product.stride + column);
}

// `left` outputs exist from this column on.
INLINE void store_result(const Product &product, int64_t row, int64_t column, Vec sum, int64_t left) {
    const int64_t at = row * product.stride + column;
    if (product.bias) sum = sum + load(product.bias + column, left);
    if (product.residual) sum = sum + load(product.residual + at, left);
    store(product.y + at, sum, left);
}

}  // namespace
}  // namespace draftmesh
