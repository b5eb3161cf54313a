#pragma once

#include <stdint.h>

namespace draftmesh {

void set_threads(int count);
int numa_nodes();

// Runs task(context, i) for every i in [0, count), the caller taking part. Tasks must not throw.
void run_tasks(int64_t count, void (*task)(const void *, int64_t), const void *context);

// The calling thread's buffer, 64-byte aligned; valid until that thread's next call.
void *scratch(int64_t bytes);

template <class Body> static void parallel_for(int64_t count, const Body &body) {
    run_tasks(count, [](const void *b, int64_t i) { (*static_cast<const Body *>(b))(i); }, &body);
}

}  // namespace draftmesh
