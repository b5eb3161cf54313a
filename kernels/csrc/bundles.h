// How a linear layer's panels are shared out and fetched. A core reads memory faster in several
// streams than in one, by half on Zen 3. So a task takes a bundle of panels that lie far apart, and
// they take turns, a strip at a time.
#pragma once

#include "threads.h"
#include "vec.h"

namespace draftmesh {
namespace {

constexpr int MOST_IN_BUNDLE = 4;

// A sweep's rows times `count` panels: `first`, and every `stride`-th after it.
struct Bundle {
    uint32_t sweep, first, stride, count;

    int64_t panel(int i) const { return first + i * stride; }
};

// A linear layer's tasks. Consecutive ones go on in the same streams.
class Bundles {
  public:
    // `most` is how many panels' sums a task has room for.
    Bundles(uint32_t sweeps, uint32_t panels, int most) : sweeps(sweeps), panels(panels), nodes(numa_nodes()), threads(thread_count()) {
        constexpr int TASKS_A_THREAD = 2;
        const int64_t plenty = int64_t(sweeps) * panels / (TASKS_A_THREAD * threads);
        stride = ceil_div(panels, nodes > 1 ? 1 : greater(1, lesser(plenty, lesser(most, MOST_IN_BUNDLE))));
        if (sweeps == 1) stride = lesser(panels, round_up(stride, threads));  // equal shares
    }

    int64_t size() const { return int64_t(sweeps) * stride; }

    // Each NUMA node's threads packed one range of every matrix's panels, which is then in its memory.
    // So all sweeps of that range come together, and fall to those threads. A bundle is then one panel.
    Bundle at(uint32_t task) const {
        if (nodes == 1) return from(task / stride, task % stride);
        const uint32_t node = ((task / sweeps + 1) * nodes - 1) / panels;
        const uint32_t first = panels * node / nodes, count = panels * (node + 1) / nodes - first;
        return from((task - first * sweeps) / count, first + (task - first * sweeps) % count);
    }

    // The next one of the thread's range. At the range's end it is the same one, since fetching
    // another thread's weights would only take bandwidth.
    Bundle after(uint32_t task) const {
        const bool ends_range = int64_t(task) * threads % size() + threads >= size();
        return at(task + !ends_range);
    }

  private:
    Bundle from(uint32_t sweep, uint32_t first) const { return {sweep, first, stride, (panels - first + stride - 1) / stride}; }

    uint32_t sweeps, panels, nodes, threads, stride;
};

struct Stream {
    uintptr_t start;
    const Stream *next;  // in a ring
};

// What an inner loop fetches while it computes. The streams take turns.
struct Prefetcher {
    // Where the next fetch is due. It may lie past the weights' end.
    INLINE const char *next() {
        const uintptr_t address = stream->start + offset;
        stream = stream->next, offset += step;
        return reinterpret_cast<const char *>(address);
    }

    template <int LINES> INLINE void fetch() {
        const char *first = next();
        for (int line = 0; line < LINES; line++) prefetch(first + 64 * line);
    }

    const Stream *stream;
    uintptr_t offset, step;
};

// The streams of a bundle: its panels, and then those of the thread's next one.
class Streams {
  public:
    // `start_of(sweep, panel)` is where that panel's `size` bytes lie.
    template <class StartOf> Streams(const Bundle &own, const Bundle &next, int64_t size, const StartOf &start_of) : count(own.count), size(size) {
        for (int i = 0; i < count; i++) {
            starts[i] = start_of(own.sweep, own.panel(i)), nexts[i] = start_of(next.sweep, next.panel(lesser(i, next.count - 1)));
            ring[i].next = &ring[i + 1 < count ? i + 1 : 0];
        }
    }

    const char *start(int i) const { return starts[i]; }

    // Fetches from `position` in each panel on. `tiles` fetches for each panel move all streams by `bytes`.
    Prefetcher from(int64_t position, int64_t bytes, int tiles) {
        for (int i = 0; i < count; i++)
            ring[i].start = position < size ? uintptr_t(starts[i]) + position : uintptr_t(nexts[i]) + position - size;
        return {ring, 0, (uint32_t(bytes) - 1) / uint32_t(count * tiles) + 1};
    }

  private:
    int count;
    int64_t size;
    const char *starts[MOST_IN_BUNDLE], *nexts[MOST_IN_BUNDLE];
    Stream ring[MOST_IN_BUNDLE];
};

}  // namespace
}  // namespace draftmesh
