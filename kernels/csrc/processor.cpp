#include "processor.h"

#if defined(DRAFTMESH_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace draftmesh {
namespace {

#if defined(DRAFTMESH_X86)
// Linux lends the matrix unit's registers only to a process that asks.
bool granted_amx() {
#if defined(__linux__)
    constexpr unsigned BF16_AND_INT8 = 1 << 22 | 1 << 25;
    constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & BF16_AND_INT8) == BF16_AND_INT8 &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
    return false;
#endif
}

bool has_avx_vnni() {  // older compilers have no name for it
    unsigned features, b, c, d;
    return __get_cpuid_count(7, 1, &features, &b, &c, &d) && features & 1 << 4;
}

// In an emulated build, every set is made of AVX2's instructions.
struct Features {
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx_vnni = avx2 && (EMULATED || has_avx_vnni());
    bool avx512 = avx2 && (EMULATED || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")));
    bool avx512_vnni = avx512 && (EMULATED || __builtin_cpu_supports("avx512vnni"));
    bool avx512_bf16 = avx512_vnni && (EMULATED || __builtin_cpu_supports("avx512bf16"));
    bool amx = avx512_bf16 && (EMULATED || granted_amx());
};
#endif

#if defined(BUILT_amx) && defined(BUILT_avx512_bf16)
// The matrix unit's integer sums are exact, but its bfloat16 sums are another arithmetic.
Ops exact_amx() {
    Ops ops = avx512_bf16;
    ops.name = amx.name, ops.inexact = &amx;
    ops.linear = [](const Groups &in, const Product &product) {
        (in.groups[0].matrix->dtype == DType::grouped ? amx : avx512_bf16).linear(in, product);
    };
    return ops;
}
#endif

}  // namespace

std::vector<const Ops *> supported() {
    std::vector<const Ops *> all;
#if defined(DRAFTMESH_X86)
    [[maybe_unused]] const Features has;
#endif
#if defined(BUILT_amx) && defined(BUILT_avx512_bf16)
    static const Ops on_amx = exact_amx();
    if (has.amx) all.push_back(&on_amx);
#endif
#if defined(BUILT_avx512_bf16)
    if (has.avx512_bf16) all.push_back(&avx512_bf16);
#endif
#if defined(BUILT_avx512_vnni)
    if (has.avx512_vnni) all.push_back(&avx512_vnni);
#endif
#if defined(BUILT_avx512)
    if (has.avx512) all.push_back(&avx512);
#endif
#if defined(BUILT_avx_vnni)
    if (has.avx_vnni) all.push_back(&avx_vnni);
#endif
#if defined(BUILT_avx2)
    if (has.avx2) all.push_back(&avx2);
#endif
#if defined(BUILT_neon_dot) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) all.push_back(&neon_dot);
#elif defined(BUILT_neon_dot) && defined(__APPLE__)
    all.push_back(&neon_dot);
#endif
    all.push_back(&portable);
    return all;
}

}  // namespace draftmesh
