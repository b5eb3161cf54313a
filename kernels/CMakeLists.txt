cmake_minimum_required(VERSION 3.18...3.31)
project(draftmesh_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# A compiler that may fuse a multiply and an add can do so for one tile size and not another.
add_compile_options(-ffp-contract=off -fno-math-errno)

option(SANITIZE "Stop at the first finding of AddressSanitizer or UBSan" OFF)
if(SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_cpu NOMINSIZE
  csrc/module.cpp csrc/threads.cpp csrc/layout.cpp csrc/sample.cpp csrc/route.cpp
  csrc/processor.cpp csrc/pack.cpp csrc/pack_grouped.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

set(INSTRUCTION_SETS "" CACHE STRING "Builds only these and portable, which is quicker. By default, all")
set(EMULATOR "" CACHE FILEPATH "For tests: a header that makes the sets above AVX2 of its instructions")

function(add_instruction_set name)
  if(INSTRUCTION_SETS AND NOT name IN_LIST INSTRUCTION_SETS AND NOT name STREQUAL "portable")
    return()
  endif()
  target_compile_definitions(_cpu PRIVATE BUILT_${name})
  add_library(${name} OBJECT csrc/isa.cpp csrc/isa_delta_net.cpp csrc/isa_encoder.cpp csrc/isa_linear.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name})
  if(EMULATOR AND NOT name MATCHES "portable|avx2")
    set(ARGN -mavx2 -mfma -mf16c -O1 -Wno-psabi -include ${EMULATOR} -DEMULATE_${name})
  endif()
  # GCC 12 warns of its own AVX-512 intrinsics.
  target_compile_options(${name} PRIVATE -Wall -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  target_compile_definitions(_cpu PRIVATE DRAFTMESH_X86 EMULATED=$<BOOL:${EMULATOR}>)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mfma)
  add_instruction_set(avx512_vnni -mavx512f -mavx512bw -mavx512vnni -mfma)
  add_instruction_set(avx512_bf16 -mavx512f -mavx512bw -mavx512bf16 -mavx512vnni -mfma)
  add_instruction_set(amx -mavx512f -mavx512bw -mavx512bf16 -mavx512vnni
    -mfma -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass moves loads up until a tile's sums spill.
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

install(TARGETS _cpu LIBRARY DESTINATION draftmesh_kernels)
