// The inner loops of linear layers on Intel's matrix unit. Panels and tiles already lie as its
// registers want them. A row's sums take nothing from the other rows, as in tile.h.
#pragma once

#include "bundles.h"
#include "pairs.h"

namespace draftmesh {
namespace {

#if defined(__AMX_BF16__)
constexpr int AMX_ROWS = 16;  // of one register; a tile has two
template <> constexpr int TALLEST<bf16> = 2 * AMX_ROWS;
template <> constexpr bool IN_STRIPS<bf16> = false;  // the registers take long to set up

// Registers 0 to 3 hold sums, 4 and 5 the upper and lower rows' inputs, 6 and 7 weights.
// A row of inputs has `input_bytes`, and meets a row of weights with each four of them.
INLINE void shape_registers(int rows, int input_bytes) {
    struct alignas(64) {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shape = {{1}};
    const int upper = lesser(rows, AMX_ROWS), lower = rows - upper;
    const int heights[] = {upper, upper, lower, lower, upper, lower, input_bytes / 4, input_bytes / 4};
    for (int i = 0; i < 8; i++)
        shape.rows[i] = heights[i], shape.bytes[i] = !heights[i] ? 0 : i / 2 == 2 ? input_bytes : 64;
    asm volatile("" : : "r"(&shape) : "memory");  // GCC's intrinsics do not say what they read
    _tile_loadconfig(&shape);                     // also zeroes them
}

void multiply(int rows, const Pairs<bf16> &reader, const bf16 *x, int64_t, int64_t pairs, Prefetcher &ahead, float *y) {
    const bf16 *panel = reinterpret_cast<const bf16 *>(reader.pairs);
    constexpr int PAIR_BYTES = 2 * PANEL_WIDTH * sizeof(bf16), SUM_BYTES = PANEL_WIDTH * sizeof(float);
    alignas(64) bf16 last_run[RUN * PANEL_WIDTH];
    const auto fetch_pairs = [&](int pairs) {
        for (const uintptr_t end = ahead.offset + pairs * ahead.step; ahead.offset < end; ahead.offset += 64)
            prefetch((const void *)(ahead.stream->start + ahead.offset));
    };
    shape_registers(rows, RUN * sizeof(bf16));
    for (; pairs > 0; pairs -= RUN / 2, x += rows * RUN, panel += RUN * PANEL_WIDTH) {
        const bf16 *weights = panel;
        if (pairs < RUN / 2) {  // a whole register would read past the panel
            memset(last_run, 0, sizeof last_run);
            weights = static_cast<bf16 *>(memcpy(last_run, panel, pairs * PAIR_BYTES));
        }
        asm volatile("" : : "r"(weights) : "memory");
        // A register's load stalls on lines that are not in the first cache: fetch two runs ahead.
        UNROLLED for (int i = 0; i < PANEL_WIDTH; i++)
            __builtin_prefetch((const void *)(uintptr_t(panel) + 64 * (2 * PANEL_WIDTH + i)), 0, 3);
        for (int i = 0; i < rows; i++) __builtin_prefetch((const void *)(uintptr_t(x) + 64 * (2 * rows + i)), 0, 3);
        fetch_pairs(RUN / 4);
        _tile_loadd(4, x, RUN * sizeof(bf16));
        _tile_loadd(6, weights, PAIR_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        fetch_pairs(RUN / 4);
        _tile_loadd(7, weights + 2 * LANES, PAIR_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (rows <= AMX_ROWS) continue;
        _tile_loadd(5, x + AMX_ROWS * RUN, RUN * sizeof(bf16));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, y, SUM_BYTES);
    _tile_stored(1, y + LANES, SUM_BYTES);
    if (rows > AMX_ROWS) {
        _tile_stored(2, y + AMX_ROWS * PANEL_WIDTH, SUM_BYTES);
        _tile_stored(3, y + AMX_ROWS * PANEL_WIDTH + LANES, SUM_BYTES);
    }
    _tile_release();  // or every context switch would save 8 KiB
}

// For grouped weights: one run of 2 * AMX_ROWS rows, `stride` bytes apart, times the codes of a panel.
INLINE void count_on_amx(const Words (&codes)[2][RUN / 4], const int8_t *x, int64_t stride,
                         Ints (&counts)[2 * AMX_ROWS][2]) {
    asm volatile("" : : "r"(codes), "r"(counts) : "memory");
    _tile_loadd(6, codes[0], 64);
    _tile_loadd(7, codes[1], 64);
    _tile_loadd(4, x, stride);
    _tile_loadd(5, x + AMX_ROWS * stride, stride);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    _tile_dpbsud(0, 4, 6);
    _tile_dpbsud(1, 4, 7);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
    _tile_stored(0, &counts[0][0], sizeof counts[0]);
    _tile_stored(1, &counts[0][1], sizeof counts[0]);
    _tile_stored(2, &counts[AMX_ROWS][0], sizeof counts[0]);
    _tile_stored(3, &counts[AMX_ROWS][1], sizeof counts[0]);
    asm volatile("" : : "r"(counts) : "memory");
}
#endif

}  // namespace
}  // namespace draftmesh
