// What the bindings and the kernels agree on. Every instruction set's translation unit includes
// this, so it holds only plain data and functions with internal linkage: the linker must never
// merge a copy compiled for AVX-512 with one that has to run anywhere.
#pragma once

#include <stdint.h>
#include <string.h>

namespace draftmesh {

// The last two are layouts of weights; see panels.h.
enum class DType { float32, bfloat16, float16, fp8, int8, bf16_in_12_bits, grouped };

enum class Activation { silu, gelu };

struct bf16 {
    uint16_t bits;
};

struct f16 {
    uint16_t bits;
};

struct fp8 {  // e4m3
    uint8_t bits;
};

// Floats in one vector, on every instruction set.
constexpr int LANES = 16;
// Inputs that a linear layer takes together.
constexpr int RUN = 2 * LANES;

// Weights that are small integers: `scale * (code - zero) + offset`. See draftmesh_kernels.Grouped.
// Gives the low three bits of `span` codes at a time, for an index of 8 + high_bits bits.
struct Codebook {
    const uint32_t *words;  // byte i has code i, and in its high nibble code 4 + i
    int span, high_bits;

    bool operator==(const Codebook &) const = default;
};

struct Grouping {
    int bits, zero;
    int block;  // columns that share a stored scale and offset
    int groups;  // in each run of columns: 1, or 2 with factors of their own
    DType scale_type, offset_type;
    bool has_offsets, has_factors, has_table;
    uint8_t table[16];  // the code that each stored value stands for
    int64_t columns;
    const int32_t *order;  // the input that each column meets, or -1; null if they are the same
    Codebook codebook;     // if it has words, `bits` counts only those above the codebook's
    bool fp8_factors;

    bool operator==(const Grouping &) const = default;
};

// Weights [outputs, inputs], zero-padded and cut into panels of `width` outputs each.
struct Matrix {
    char *data;
    DType dtype;
    int64_t outputs, inputs;
    int width;
    const float *scales;  // int8: one for each output
    int scale_shift;      // fp8: 2^scale_shift inputs share a scale
    Grouping grouping;
};

// A linear layer's activations. Rows of y and of the residual are `stride` floats apart.
struct Product {
    const float *x, *bias, *residual;
    float *y;
    int64_t stride;
};

// The rows `order[first, first + count)` of a linear layer's results come from one matrix.
struct Group {
    const Matrix *matrix;
    int64_t first, count;
};

// Matrices of one shape, type and Grouping, each with its rows. Without an order, the rows lie in theirs.
struct Groups {
    const Group *groups;
    const int32_t *order;
    int count;
    int results_of_input = 1;  // this many consecutive rows of results have one input row
};

// A block is [layer][kv head][keys, values]. The keys are one panel of width block_size, so that
// scoring them is a linear layer; the values are [block_size][head_dim].
// With a latent, it is [layer][block_size][head_dim].
struct Cache {
    char *data;
    DType dtype;
    int64_t blocks, stride;  // the second in bytes
    int layers, heads, kv_heads, head_dim, block_size, latent, first_slot;
};

// One sequence's rows in a pass; see draftmesh_kernels.Span.
struct Span {
    const int32_t *blocks, *parents, *depths;  // a node's depth is 0 if it follows the trunk
    int first_row, start, end, trunk, dropped;
};

struct Batch {
    const Span *spans;
    int span_count;
};

// Attention outside the pool. Queries and results are [rows][heads][size]; keys and values are
// [heads][count][size], so that one head's do not crowd into a few cache sets.
struct Piece {
    const float *queries, *keys, *values;
    float *y, *lse;
    int rows, count, heads, key_dim, value_dim;
    bool causal;
};

// See draftmesh_kernels.SparseAttention. Queries are [rows][heads][size], and slots [rows][chosen].
struct Index {
    const float *queries, *weights;
    int32_t *slots;
    int heads, size, chosen;
};

struct Choice {
    const float *queries;
    const int32_t *slots;
    int size, chosen;
};

struct Routing {
    int experts, top_k, groups, top_groups;
    bool sigmoid, normalize;
    float scale;
};

struct DeltaNetOps;  // see delta_net.h
struct EncoderOps;   // see encoder.h

// The kernels that are compiled once for each instruction set. Activations are float32.
struct Ops {
    const char *name;
    int panel_width;
    bool reads_12_bits;  // whether bfloat16 weights are best held in 12 bits
    void (*linear)(const Groups &, const Product &);
    void (*attention)(const Cache &, const Batch &, int layer, float scale, int window, const float *sinks,
                      const float *queries, float *y);
    void (*latent_attention)(const Cache &, const Batch &, int layer, float scale, const float *queries,
                             float *y);
    void (*choose_keys)(const Cache &, const Batch &, int layer, const Index &);
    void (*attend_chosen)(const Cache &, const Batch &, int layer, float scale, const Choice &, float *y);
    void (*attend_piece)(const Piece &, float scale);
    void (*rms_norm)(const float *x, int64_t rows, int64_t size, const float *weight, float eps,
                     float *y);
    void (*gated)(Activation, const float *x, int64_t rows, int64_t size, float *y);
    void (*gated_clamped)(const float *x, int64_t rows, int64_t size, float alpha, float limit, float *y);
    void (*soft_cap)(const float *x, int64_t rows, int64_t size, float cap, float *y);
    // y = x * factor + addend, or the product if there is no addend. y may be either of them.
    void (*scale_add)(const float *x, int64_t size, float factor, const float *addend, float *y);
    const DeltaNetOps *delta_net;
    const EncoderOps *encoder;
    const Ops *inexact;  // a faster form that agrees only to rounding, if there is one
};

extern const Ops portable, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx, neon_dot;

// The kernels that only move data or are scalar.
void rotate(const float *x, const float *rotation, int size, float *y);
void rope_and_store(const Cache &, const Batch &, int layer, const float *qkv,
                    const float *rotations, float *queries);
void move_slot(const Cache &, const int32_t *blocks, int from, int to);
void store_latents(const Cache &, const Batch &, int layer, const float *keys);
void load_latents(const Cache &, const int32_t *blocks, int layer, int start, int end, float *keys);
void route(const Routing &, const float *logits, const float *bias, int32_t *experts, float *weights);
void sample(const float *logits, int64_t size, double temperature, uint64_t key, int count, int64_t *ids,
          float *scores);

namespace {

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline float widen(float x) { return x; }
inline float widen(int8_t x) { return x; }
inline float widen(bf16 x) { return __builtin_bit_cast(float, uint32_t(x.bits) << 16); }
inline float widen(f16 x) {
    const uint32_t size = x.bits & 0x7fff;
    const float value = size < 0x7c00 ? __builtin_bit_cast(float, size << 13) * 0x1p112f
                                      : __builtin_bit_cast(float, size << 13 | 0x7f800000);
    return x.bits & 0x8000 ? -value : value;
}

inline float widen(fp8 x) {
    const uint32_t size = x.bits & 0x7f;
    const float value = size < 8 ? size * 0x1p-9f : __builtin_bit_cast(float, (size << 20) + (120 << 23));
    return x.bits & 0x80 ? -value : value;
}

inline void narrow(float x, float &to) { to = x; }
inline void narrow(float x, bf16 &to) {  // to nearest, ties to even
    const uint32_t bits = __builtin_bit_cast(uint32_t, x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void narrow(float x, fp8 &to) {  // the same, and saturating
    const float size = __builtin_fabsf(x) < 448 ? __builtin_fabsf(x) : 448;
    const uint32_t bits = __builtin_bit_cast(uint32_t, size);
    // A float's last bit at 2^14 is worth 2^-9, the step of the subnormals.
    to.bits = size < 0x1p-6f ? __builtin_bit_cast(uint32_t, size + 0x1p14f)
                             : (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    if (x == x) to.bits |= __builtin_bit_cast(uint32_t, x) >> 24 & 0x80;  // processors differ in a NaN's sign
}

// Where input k of output n lies in a panel. Inputs 2i and 2i + 1 share a lane, unless the type is
// one that an instruction widens in order.
template <class T> inline int64_t panel_index(int64_t k, int64_t n, int64_t width) {
    return sizeof(T) < 4 && !__is_same(T, f16) ? (k / 2 * width + n) * 2 + k % 2 : k * width + n;
}

template <class T> inline T *keys_of(const Cache &c, int64_t block, int layer, int kv_head) {
    const int64_t index = int64_t(layer) * c.kv_heads + kv_head;
    return reinterpret_cast<T *>(c.data + block * c.stride) + index * 2 * c.block_size * c.head_dim;
}

template <class T> inline T *values_of(const Cache &c, int64_t block, int layer, int kv_head) {
    return keys_of<T>(c, block, layer, kv_head) + c.block_size * c.head_dim;
}

template <class T> inline T *latent_of(const Cache &c, const int32_t *blocks, int layer, int slot) {
    const int64_t index = int64_t(layer) * c.block_size + slot % c.block_size;
    return reinterpret_cast<T *>(c.data + blocks[slot / c.block_size] * c.stride) + index * c.head_dim;
}

// Calls body with a value of the element type.
template <class Body> inline void with_cache_type(DType dtype, Body body) {
    dtype == DType::fp8 ? body(fp8{}) : dtype == DType::bfloat16 ? body(bf16{}) : body(float{});
}

}  // namespace
}  // namespace draftmesh
