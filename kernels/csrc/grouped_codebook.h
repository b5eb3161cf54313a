// The reader of grouped weights whose codes come from a codebook.
#pragma once

#include "grouped_runs.h"

namespace draftmesh {
namespace {
namespace grouped {

INLINE Words gather(const uint32_t *words, Words indices) {
    Words found;
#if defined(__AVX2__)
    UNROLLED for (int i = 0; i < WIDTH; i += 8) {
        const __m256i eight = _mm256_i32gather_epi32((const int *)words, read<__m256i>((const uint32_t *)&indices + i), 4);
        memcpy((uint32_t *)&found + i, &eight, sizeof eight);
    }
#else
    UNROLLED for (int i = 0; i < WIDTH; i++) found[i] = words[indices[i]];
#endif
    return found;
}

// Not inlined, since the tiles of every height would each get a copy.
template <int SPAN> __attribute__((noinline)) void look_up_run(const Grouping &g, const char *planes, Words (&codes)[VECTORS][QUADS]) {
    const Codebook book = {g.codebook.words, SPAN, g.codebook.high_bits};
    const Words table = biased<8>(read_table(g.table));
    const bool has_signs = g.bits;
    const char *indices = planes + has_signs * 4 * OUTPUTS;
    for (int v = 0; v < VECTORS; v++) {
        const Words signs = has_signs ? read<Words>(planes + 4 * v * WIDTH) : Words{};
        UNROLLED for (int entry = 0; entry < RUN / SPAN; entry++) {
            const Words word = gather(book.words, index_of(book, entry, [&](int i) { return read_octets(indices + i * OUTPUTS + v * WIDTH); }));
            UNROLLED for (int quad = entry * SPAN / 4; quad < (entry + 1) * SPAN / 4; quad++)
                codes[v][quad] = look_up(table, looked_up_quad<SPAN>(quad, word, signs));
        }
    }
}

template <int GROUPS> class CodebookRuns : public PackedRuns<4, true, GROUPS, false> {
    using Packed = PackedRuns<4, true, GROUPS, false>;

  public:
    using Packed::Packed;

    INLINE void next() {
        Packed::next();
        (this->g.codebook.span == 4 ? look_up_run<4> : look_up_run<8>)(this->g, this->words, whole);
    }

    INLINE Words codes(int v, int quad) const { return whole[v][quad]; }

  private:
    Words whole[VECTORS][QUADS];
};

}  // namespace grouped
}  // namespace
}  // namespace draftmesh
