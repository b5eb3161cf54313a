// What Python may do with the threads. Kernels see only threads.h.
#pragma once

#include <stdint.h>

#include <utility>
#include <vector>

namespace draftmesh {

// `nodes` has the processors of each NUMA node to spread the threads over, or nothing.
void set_threads(int count, const std::vector<std::vector<int>> &nodes);

// The nanoseconds that the calling thread worked alone before a job, and those of each of its tasks.
using TimedJob = std::pair<int64_t, std::vector<int64_t>>;

// In between, jobs are divided as for all threads, but the caller runs and times every task.
void start_timing_tasks();
std::vector<TimedJob> stop_timing_tasks();

}  // namespace draftmesh
