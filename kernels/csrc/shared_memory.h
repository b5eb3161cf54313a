// Collectives among the ranks of one host. Each writes its part of a result to memory that all
// have mapped, waits for the others, and copies out the whole.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "arrays.h"
#include "threads.h"

namespace draftmesh {
namespace {

class SharedMemory {
  public:
    using Bytes = Array<uint8_t, nb::ndim<1>>;

    // The memory starts as zeros. It holds each rank's counter, and then two buffers.
    SharedMemory(Bytes memory, int rank, int ranks, double timeout_seconds)
        : memory(memory), rank(rank), ranks(ranks), timeout(timeout_seconds),
          counters(reinterpret_cast<Counter *>(memory.data())),
          capacity((int64_t(memory.size()) - ranks * int64_t(sizeof(Counter))) / int64_t(2 * sizeof(float))) {
        require(0 <= rank && rank < ranks, "rank out of range");
        require(capacity > 0 && uintptr_t(counters) % alignof(Counter) == 0, "the memory is too small or not aligned");
    }

    // Fills y. This rank gives x as its columns from `first` on, in the rows for which `gives(row)`.
    // x may be y itself.
    template <class Gives> void exchange(Rows x, int64_t first, Gives gives, Output y) {
        for (int64_t start = 0, size = y.count * y.width; start < size; start += capacity) {
            // Two buffers need one wait each: nobody returns to this one before all have read it.
            float *buffer = reinterpret_cast<float *>(counters + ranks) + rounds % 2 * capacity;
            const int64_t end = std::min(size, start + capacity), first_row = start / y.width;
            const auto copy_rows = [&](const auto &copy) {
                const auto task = [&](int64_t i) { copy(first_row + i, (first_row + i) * y.width); };
                const int64_t rows = (end - 1) / y.width + 1 - first_row;
                if (end - start >= LEAST_FOR_THREADS) parallel_for(rows, task);
                else for (int64_t i = 0; i < rows; i++) task(i);
            };
            copy_rows([&](int64_t row, int64_t at) {
                const int64_t from = std::max(start, at + first), to = std::min(end, at + first + x.width);
                if (from < to && gives(row))
                    memcpy(buffer + (from - start), x[row] + (from - at - first), (to - from) * sizeof(float));
            });
            wait_for_all();
            copy_rows([&](int64_t row, int64_t at) {
                if (x.data == y.data && gives(row)) return;
                const int64_t from = std::max(start, at), to = std::min(end, at + y.width);
                memcpy(y.data + from, buffer + (from - start), (to - from) * sizeof(float));
            });
        }
    }

  private:
    static constexpr int64_t LEAST_FOR_THREADS = 1 << 15;  // floats

    struct alignas(128) Counter {
        std::atomic<uint64_t> rounds;
    };

    // Within a pass the others are microseconds behind. While they load, they may be minutes.
    void wait_for_all() {
        using namespace std::chrono_literals;
        counters[rank].rounds = ++rounds;
        const auto since = std::chrono::steady_clock::now();
        for (const Counter *other = counters; other < counters + ranks; other++)
            while (other->rounds < rounds) {
                const auto waited = std::chrono::steady_clock::now() - since;
                if (waited > timeout) throw std::runtime_error("timed out waiting for another rank");
                if (waited > 2ms) std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, 1ms));
                else if (waited > 20us) std::this_thread::yield();
            }
    }

    Bytes memory;
    int rank, ranks;
    std::chrono::duration<double> timeout;
    Counter *counters;
    int64_t capacity;  // of a buffer, in floats
    uint64_t rounds = 0;
};

// x is y's columns from `first` on, and the other ranks have the rest.
void gather(SharedMemory *shared, Rows x, int64_t first, Output y) {
    require(x.count == y.count, "x and y must have as many rows");
    require(0 <= first && first <= y.width - x.width, "columns out of range");
    shared->exchange(x, first, [](int64_t) { return true; }, y);
}

// y has the rows whose keys are in [first, end), and gets the rest from the other ranks.
void merge(SharedMemory *shared, RowsOf<const int32_t> keys, int32_t first, int32_t end, Output y) {
    require_shape(y, keys.count * keys.width, y.width, "y");
    const auto owns = [&](int64_t row) { return first <= keys.data[row] && keys.data[row] < end; };
    shared->exchange({y.data, y.count, y.width}, 0, owns, y);
}

}  // namespace
}  // namespace draftmesh
