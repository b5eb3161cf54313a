// The bfloat16 pair rule where there is no vdpbf16ps: two multiply-adds that flush denormals.
#pragma once

#include "vec.h"

namespace draftmesh {
namespace {

INLINE float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// One step of the rule, in any mode and slowly. A double holds the product exactly, and is wide
// enough that rounding the sum twice does no harm. As on x86, a result is tiny if it is so once rounded.
inline float flushing_fma(float a, float b, float sum) {
    const double exact = double(flushed(a)) * flushed(b) + sum;
    return __builtin_fabsf(float(exact * 0x1p64)) < 0x1p-62f ? __builtin_copysign(0, exact) : exact;
}

// The same step inside `with_flushing`. The product is exact unless it overflows or underflows.
INLINE Vec add_product(Vec a, Vec b, Vec sum) { return HAS_FMA ? fma(a, b, sum) : a * b + sum; }

// Runs body with denormals flushed. Returns whether its `add_product`s are sure to have followed the rule.
template <class Body> INLINE bool with_flushing(const Body &body) {
#if defined(__x86_64__)
    constexpr uint32_t FLUSH = 0x8040, OVERFLOWED_OR_UNDERFLOWED = 0x18;
    const uint32_t before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((HAS_FMA ? before : before & ~OVERFLOWED_OR_UNDERFLOWED) | FLUSH);
    body();
    const bool followed = HAS_FMA || !(__builtin_ia32_stmxcsr() & OVERFLOWED_OR_UNDERFLOWED);
    __builtin_ia32_ldmxcsr(before);
    return followed;
#elif defined(__aarch64__)
    // Arm also flushes a result that would have rounded up to the least normal number.
    constexpr uint64_t FLUSH = 1 << 24, UNDERFLOWED = 8;
    uint64_t before, status;
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpsr, xzr; msr fpcr, %0" : : "r"(before | FLUSH) : "memory");
    body();
    asm volatile("mrs %0, fpsr; msr fpcr, %1" : "=&r"(status) : "r"(before) : "memory");
    return !(status & UNDERFLOWED);
#else
    return false;
#endif
}

}  // namespace
}  // namespace draftmesh
