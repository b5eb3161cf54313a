#include "processor.h"

#if defined(DRAFTMESH_X86) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace draftmesh {
namespace {

// Linux lends the matrix unit's registers only to a process that asks.
[[maybe_unused]] bool granted_amx() {
#if defined(DRAFTMESH_X86) && defined(__linux__)
    constexpr int AMX_BF16 = 1 << 22, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && features & AMX_BF16 &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
    return false;
#endif
}

}  // namespace

std::vector<const Ops *> supported() {
    std::vector<const Ops *> all;
#if defined(DRAFTMESH_X86)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
            if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
                if (granted_amx()) all.push_back(&amx);
                all.push_back(&avx512_bf16);
            }
            all.push_back(&avx512);
        }
        all.push_back(&avx2);
    }
#endif
    all.push_back(&portable);
    return all;
}

}  // namespace draftmesh
