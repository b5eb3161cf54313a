// Reads memory as fast as one thread can. read_rate.py runs it on every core.
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX2__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
#define LINE 64

typedef uint64_t words __attribute__((vector_size(WIDTH)));

// Walks `streams` parts of the range side by side, and prefetches `ahead` bytes on in each.
// The result only keeps the compiler from dropping the loads.
uint64_t read_all(const char *start, size_t bytes, size_t streams, size_t ahead) {
    const size_t part = bytes / streams / LINE * LINE;
    words seen = {0};
    for (size_t offset = 0; offset < part; offset += LINE)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = start + stream * part + offset;
            if (ahead) __builtin_prefetch(line + ahead, 0, 2);
            for (size_t at = 0; at < LINE; at += WIDTH) seen ^= *(const words *)(line + at);
        }
    uint64_t result = 0;
    for (size_t lane = 0; lane < WIDTH / sizeof result; lane++) result ^= seen[lane];
    return result;
}
