// The inner loop of bf16 linear layers on Intel's matrix unit. Panels and tiles already lie as its
// registers want them. A row's sums take nothing from the other rows, as in tile.h.
#pragma once

#include "tile.h"

namespace draftmesh {
namespace {

#if defined(__AMX_BF16__)
constexpr int AMX_ROWS = 16;  // of one register; a tile has two
template <> constexpr int TALLEST<bf16> = 2 * AMX_ROWS;

// Registers 0 to 3 hold sums, 4 and 5 the upper and lower rows' inputs, 6 and 7 weights.
INLINE void shape_registers(int rows) {
    struct alignas(64) {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shape = {{1}};
    const int upper = lesser(rows, AMX_ROWS), lower = rows - upper;
    const int heights[] = {upper, upper, lower, lower, upper, lower, RUN / 2, RUN / 2};
    for (int i = 0; i < 8; i++) shape.rows[i] = heights[i], shape.bytes[i] = heights[i] ? 64 : 0;
    asm volatile("ldtilecfg %0" : : "m"(shape));  // also zeroes them
}

void multiply(int rows, const bf16 *panel, const bf16 *x, int64_t pairs, Ahead ahead, float *y) {
    constexpr int PAIR_BYTES = 2 * PANEL_WIDTH * sizeof(bf16), SUM_BYTES = PANEL_WIDTH * sizeof(float);
    alignas(64) bf16 last_run[RUN * PANEL_WIDTH];
    const auto prefetch = [&](int pairs) {
        for (const uintptr_t end = ahead.start + pairs * ahead.step; ahead.start < end; ahead.start += 64)
            __builtin_prefetch((const void *)ahead.start, 0, 2);
    };
    shape_registers(rows);
    for (; pairs > 0; pairs -= RUN / 2, x += rows * RUN, panel += RUN * PANEL_WIDTH) {
        const bf16 *weights = panel;
        if (pairs < RUN / 2) {  // a whole register would read past the panel
            memset(last_run, 0, sizeof last_run);
            weights = static_cast<bf16 *>(memcpy(last_run, panel, pairs * PAIR_BYTES));
        }
        asm volatile("" : : "r"(weights) : "memory");  // GCC's intrinsics do not say what they read
        // A register's load stalls on lines that are not in the first cache: fetch two runs ahead.
        UNROLLED for (int i = 0; i < PANEL_WIDTH; i++)
            __builtin_prefetch((const void *)(uintptr_t(panel) + 64 * (2 * PANEL_WIDTH + i)), 0, 3);
        for (int i = 0; i < rows; i++) __builtin_prefetch((const void *)(uintptr_t(x) + 64 * (2 * rows + i)), 0, 3);
        prefetch(RUN / 4);
        _tile_loadd(4, x, RUN * sizeof(bf16));
        _tile_loadd(6, weights, PAIR_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        prefetch(RUN / 4);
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
#endif

}  // namespace
}  // namespace draftmesh
