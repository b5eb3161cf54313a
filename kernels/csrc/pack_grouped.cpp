#include "pack.h"
#include "panels.h"
#include "threads.h"

namespace draftmesh {
namespace {

using grouped::OUTPUTS, grouped::QUADS;

// Adds a field's bits to one output's codes, a byte each, above the `below` bits that they have.
// `ones` has a 1 in each of the bytes that are taken at a time.
template <class Bytes> void add_field(const BitField field, int64_t output, int64_t columns, int below, Bytes ones, uint8_t *codes) {
    const uint8_t *from = field.data + output * columns * field.width / 8;
    const Bytes mask = ones * ((1 << field.width) - 1);
    for (const uint8_t *end = codes + columns; codes < end; from += field.run)
        for (int shift = 0; shift < 8; shift += field.width, codes += field.run)
            for (int i = 0; i < field.run; i += sizeof(Bytes)) {
                Bytes bytes, held;
                memcpy(&bytes, from + i, sizeof bytes), memcpy(&held, codes + i, sizeof held);
                held |= (bytes >> shift & mask) << below;
                memcpy(codes + i, &held, sizeof held);
            }
}

// The inverse of grouped::quad_of. Word i goes to words[i * OUTPUTS].
template <int BITS> void pack_run(const uint8_t *codes, uint32_t *words) {
    constexpr int LOW = grouped::low_bits(BITS), HIGH = BITS - LOW;
    constexpr uint32_t BYTES = 0x01010101;
    uint32_t quads[QUADS], packed[BITS] = {};
    memcpy(quads, codes, RUN);
    _Pragma("GCC unroll 8") for (int i = 0; i < QUADS; i++) {
        packed[i * LOW / 8] |= (quads[i] & BYTES * ((1 << LOW) - 1)) << i * LOW % 8;
        if constexpr (HIGH > 0) packed[LOW + i * HIGH / 8] |= (quads[i] >> LOW & BYTES * ((1 << HIGH) - 1)) << i * HIGH % 8;
    }
    _Pragma("GCC unroll 8") for (int i = 0; i < BITS; i++) words[i * OUTPUTS] = packed[i];
}

template <> void pack_run<6>(const uint8_t *codes, uint32_t *words) {
    for (int half = 0; half < 2; half++, codes += RUN / 2, words += 3 * OUTPUTS) {
        uint32_t quads[4];
        memcpy(quads, codes, sizeof quads);
        const uint32_t wanted = quads[3] ^ grouped::fourth_quad(quads[0], quads[1], quads[2]);
        for (int i = 0; i < 3; i++) words[i * OUTPUTS] = quads[i] | (wanted << 2 * (i + 1) & 0xc0c0c0c0);
    }
}

// Element `from` of an array of 2-byte or 4-byte floats.
void copy_float(char *to, const char *array, int64_t from, int size) {
    size == 2 ? memcpy(to, array + 2 * from, 2) : memcpy(to, array + 4 * from, 4);
}

// The grouping is a copy, or each byte that is written would have it read again.
template <int BITS> void pack_output(const Grouping g, const GroupedSource &from, int64_t output, char *to) {
    typedef uint32_t Sixteen __attribute__((vector_size(16)));
    const grouped::Sizes sizes(g);
    const int n = output % OUTPUTS, scale_size = size_of(g.scale_type), offset_size = size_of(g.offset_type);
    const int64_t blocks = g.columns / g.block;
    uint8_t *codes = static_cast<uint8_t *>(memset(scratch(g.columns), 0, g.columns));
    int below = 0;
    for (const BitField &field : from.fields) {
        if (field.run % 16) add_field(field, output, g.columns, below, uint8_t(1), codes);
        else add_field(field, output, g.columns, below, Sixteen{} + 0x01010101, codes);
        below += field.width;
    }

    const int index_bytes = grouped::index_bytes(g.codebook);
    const uint8_t *indices = from.indices + output * g.columns / RUN * index_bytes;
    int64_t group = output * g.columns / RUN * g.groups;
    for (int64_t block = output * blocks; block < (output + 1) * blocks; block++) {
        copy_float(to + n * scale_size, from.scales, block, scale_size);
        if (g.has_offsets) copy_float(to + sizes.scales + n * offset_size, from.offsets, block, offset_size);
        to += sizes.header;
        for (int run = 0; run < g.block / RUN; run++, codes += RUN, to += sizes.run) {
            for (int i = 0; g.has_factors && i < g.groups; i++, group++) {
                to[i * OUTPUTS + n] = from.scale_factors[group];
                if (g.has_offsets) to[(g.groups + i) * OUTPUTS + n] = from.offset_factors[group];
            }
            if constexpr (BITS > 0) pack_run<BITS>(codes, reinterpret_cast<uint32_t *>(to + sizes.factors) + n);
            for (int i = 0; i < index_bytes; i++) to[sizes.factors + (4 * BITS + i) * OUTPUTS + n] = *indices++;
        }
    }
}

float float_at(const char *array, DType type, int n) {
    float value = 0;
    with_weight_type(type, [&]<class T>(T) { value = widen(reinterpret_cast<const T *>(array)[n]); });
    return value;
}

}  // namespace

void pack_grouped(Matrix &m, const GroupedSource &from, const Allocate &allocate) {
    const int64_t bytes = grouped::Sizes(m.grouping).panel;
    m.data = allocate(panel_count(m) * bytes);
    const auto pack = [&]<int BITS>() {
        parallel_for(panel_count(m), [&](int64_t index) {
            char *panel = static_cast<char *>(memset(m.data + index * bytes, 0, bytes));
            for (int64_t output = index * OUTPUTS; output < lesser(m.outputs, (index + 1) * OUTPUTS); output++)
                pack_output<BITS>(m.grouping, from, output, panel);
        });
    };
    if (!m.grouping.codebook.words) grouped::with_bits(m.grouping.bits, pack);
    else m.grouping.bits ? pack.operator()<1>() : pack.operator()<0>();
}

void embed_grouped(const Matrix &m, int64_t output, float *y) {
    const Grouping &g = m.grouping;
    const grouped::Sizes sizes(g);
    const int n = output % OUTPUTS;
    for (int64_t first = 0; first < g.columns; first += 4) {
        const char *block = m.data + output / OUTPUTS * sizes.panel + first / g.block * sizes.block;
        const char *run = block + sizes.header + first % g.block / RUN * sizes.run;
        const auto *factors = reinterpret_cast<const int8_t *>(run) + first % RUN * g.groups / RUN * OUTPUTS + n;
        float scale = float_at(block, g.scale_type, n);
        float offset = g.has_offsets ? float_at(block + sizes.scales, g.offset_type, n) : 0;
        if (g.has_factors) scale *= g.fp8_factors ? widen(*reinterpret_cast<const fp8 *>(factors)) : factors[0];
        if (g.has_factors && g.has_offsets) offset *= factors[g.groups * OUTPUTS];
        const auto word = [&](int i) { return reinterpret_cast<const uint32_t *>(run + sizes.factors)[i * OUTPUTS + n]; };
        uint32_t quad = 0;
        if (const Codebook &book = g.codebook; book.words) {
            const auto byte = [&](int i) { return uint32_t(uint8_t(run[sizes.factors + (4 * g.bits + i) * OUTPUTS + n])); };
            const uint32_t found = book.words[grouped::index_of(book, first % RUN / book.span, byte)];
            const auto quad_of = book.span == 4 ? grouped::looked_up_quad<4, uint32_t> : grouped::looked_up_quad<8, uint32_t>;
            quad = quad_of(first % RUN / 4, found, g.bits ? word(0) : 0);
        } else
            grouped::with_bits(g.bits, [&]<int BITS>() { quad = grouped::quad_of<BITS, uint32_t>(first % RUN / 4, word); });
        for (int64_t column = first; column < first + 4; column++, quad >>= 8) {
            const int code = g.has_table ? g.table[quad & 15] : quad & 255;
            const int64_t input = g.order ? g.order[column] : column;
            if (0 <= input && input < m.inputs) y[input] = scale * (code - g.zero) + offset;
        }
    }
}

}  // namespace draftmesh
