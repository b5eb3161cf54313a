// Fetches a list of pieces of the cache before attention reads them. Blocks lie far apart, so the
// processor's own prefetcher cannot follow them. A few take turns, which is faster than one at a time.
#pragma once

#include "vec.h"

namespace draftmesh {
namespace {

class Pieces {
  public:
    // There is at least one. Each has `size` bytes, and `beside` of them take turns.
    Pieces(const char *const *all, int count, int beside, int64_t size)
        : first(all), at(all), last(all), end(all + count), beside(beside), size(size << FRACTION) {
        take_next();
    }

    // Keeps pace with a loop that reads TIMES times BYTES.
    template <int BYTES, int TIMES = 1> INLINE void fetch() {
        if (__builtin_expect(offset >= size, 0)) take_next();
        for (int line = 0; line < TIMES * ceil_div(BYTES, 64); line++) {
            prefetch(*at + (offset >> FRACTION));
            offset += step * lesser(BYTES, 64);
            if (++at == last) at = first;
        }
    }

  private:
    static constexpr int FRACTION = 8;  // bits of `offset`, `step` and `size`

    // After the list's end, it stays where it is.
    INLINE void take_next() {
        const int count = lesser(beside, end - last);
        offset = 0, step = count ? ((1 << FRACTION) + count - 1) / count : 0;
        if (count) at = first = last, last += count;
    }

    const char *const *first, *const *at, *const *last, *const *end;
    int64_t beside, size, offset, step;
};

}  // namespace
}  // namespace draftmesh
