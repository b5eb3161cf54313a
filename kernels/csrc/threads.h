#pragma once

#include <stdint.h>

namespace draftmesh {

int thread_count();
// Threads are spread over this many NUMA nodes, in order. 1 if they are not pinned.
int numa_nodes();

// Runs task(context, i) for every i in [0, count), the caller taking part. Tasks must not throw.
// Thread t starts on the t-th of equal ranges.
void run_tasks(int64_t count, void (*task)(const void *, int64_t), const void *context);

// The calling thread's buffer, 64-byte aligned; valid until that thread's next call.
void *scratch(int64_t bytes);
// Another such buffer, for what a job's tasks share while they use `scratch` themselves.
void *job_scratch(int64_t bytes);

template <class Body> static void parallel_for(int64_t count, const Body &body) {
    run_tasks(count, [](const void *b, int64_t i) { (*static_cast<const Body *>(b))(i); }, &body);
}

}  // namespace draftmesh
