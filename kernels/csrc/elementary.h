// exp, log, sin and cos in float64, to about an ulp. They use only IEEE's +, -, * and /, unfused,
// so they have the same bits on any processor, which libm's do not. All have internal linkage.
#pragma once

#include <stdint.h>

namespace draftmesh {
namespace {
namespace elementary {

typedef double Pair __attribute__((vector_size(16)));
typedef uint64_t PairBits __attribute__((vector_size(16)));

constexpr double INF = __builtin_inf();
// Adding it rounds to an integer, which is then in the sum's low bits.
constexpr double ROUNDER = 0x1.8p52;
// The first part of each constant is short, so that its product with a count of steps is exact.
constexpr double LN2[] = {0x1.62e42fefa4p-1, -0x1.8432a1b0e2634p-43};
constexpr double HALF_PI[] = {0x1.921fb58p+0, -0x1.dde974p-27, 0x1.1a62633145c07p-54};

struct InverseFactorials {
    double of[18] = {1};

    constexpr InverseFactorials() {
        for (int64_t n = 1, factorial = 1; n < 18; factorial *= ++n) of[n] = 1 / double(factorial);
    }
};
constexpr InverseFactorials TAYLOR;

// 0 below -708 and infinite above 709, so never a denormal.
inline Pair exp(Pair x) {
    const Pair shifted = x * 1.4426950408889634 + ROUNDER, n = shifted - ROUNDER;
    const Pair r = x - n * LN2[0] - n * LN2[1], square = r * r;
    Pair even = Pair{} + TAYLOR.of[12], odd = Pair{} + TAYLOR.of[13];
    for (int k = 10; k; k -= 2) even = even * square + TAYLOR.of[k], odd = odd * square + TAYLOR.of[k + 1];
    const Pair y = (1 + (r + square * (even + r * odd))) * (Pair)(((PairBits)shifted + 1023) << 52);
    return x < -708 ? Pair{} : x > 709 ? Pair{} + INF : y;
}

inline double exp(double x) { return exp(Pair{x, x})[0]; }

// With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2s^2/3 - 2s^4/5 - ...).
inline double log(double x) {
    if (!(x > 0 && x < INF)) return x == 0 ? -INF : x > 0 ? x : __builtin_nan("");
    const int lift = x < 0x1p-1022 ? 54 : 0;
    const int64_t bits = __builtin_bit_cast(int64_t, lift ? x * 0x1p54 : x);
    const int64_t power = (bits - __builtin_bit_cast(int64_t, 0.7071067811865476)) >> 52;  // the root of 1/2
    const double f = __builtin_bit_cast(double, bits - power * (int64_t(1) << 52)) - 1, n = power - lift;
    const double s = f / (2 + f), square = s * s;
    double rest = 0;
    for (int k = 21; k > 1; k -= 2) rest = (rest + 2.0 / k) * square;
    return n * LN2[0] + (f - (s * (f - rest) - n * LN2[1]));
}

// log(1 + x), for a finite x. The quotient makes up for the rounding of the sum.
inline double log1p(double x) {
    const double sum = 1 + x;
    return sum == 1 ? x : log(sum) * (x / (sum - 1));
}

// sin(x + quarters * pi / 2). Past 2^27 it loses accuracy, but in the same way everywhere.
inline double turned_sin(double x, int quarters) {
    const double shifted = x * 0.6366197723675814 + ROUNDER, n = shifted - ROUNDER;
    const double r = x - n * HALF_PI[0] - n * HALF_PI[1] - n * HALF_PI[2], square = r * r;
    double odd = 0, even = 0;
    for (int k = 16; k; k -= 2) odd = (odd + TAYLOR.of[k + 1]) * -square, even = (even + TAYLOR.of[k]) * -square;
    const uint64_t quadrant = __builtin_bit_cast(uint64_t, shifted) + quarters;
    const double y = quadrant & 1 ? 1 + even : r + r * odd;
    return quadrant & 2 ? -y : y;
}

inline double sin(double x) { return turned_sin(x, 0); }
inline double cos(double x) { return turned_sin(x, 1); }

}  // namespace elementary
}  // namespace
}  // namespace draftmesh
