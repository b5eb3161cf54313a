#include "processor.h"

#if defined(DRAFTMESH_X86) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(DRAFTMESH_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace draftmesh {
namespace {

#if defined(DRAFTMESH_X86)
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }
inline bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
inline bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }
#endif

// Linux lends the matrix unit's registers only to a process that asks.
[[maybe_unused]] bool granted_amx() {
#if defined(DRAFTMESH_X86) && defined(__linux__)
    constexpr unsigned BF16_AND_INT8 = 1 << 22 | 1 << 25;
    constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & BF16_AND_INT8) == BF16_AND_INT8 &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
    return false;
#endif
}

}  // namespace

std::vector<const Ops *> supported() {
    std::vector<const Ops *> all;
#if defined(BUILT_amx)
    if (has_avx512_bf16() && granted_amx()) all.push_back(&amx);
#endif
#if defined(BUILT_avx512_bf16)
    if (has_avx512_bf16()) all.push_back(&avx512_bf16);
#endif
#if defined(BUILT_avx512_vnni)
    if (has_avx512_vnni()) all.push_back(&avx512_vnni);
#endif
#if defined(BUILT_avx512)
    if (has_avx512()) all.push_back(&avx512);
#endif
#if defined(BUILT_avx2)
    if (has_avx2()) all.push_back(&avx2);
#endif
#if defined(DRAFTMESH_ARM) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) all.push_back(&neon_dot);
#elif defined(DRAFTMESH_ARM) && defined(__APPLE__)
    all.push_back(&neon_dot);
#endif
    all.push_back(&portable);
    return all;
}

}  // namespace draftmesh
