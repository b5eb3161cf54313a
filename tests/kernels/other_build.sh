#!/bin/bash
# Builds the kernels in another way, and writes build/KIND/python, which runs the checkout on them.
# Usage, from the repository's root: other_build.sh clang|emulated|arm
set -euo pipefail
kind=$1 out=$PWD/build/$1 native=$PWD/.venv/bin/python
# Outside its environment, whose editable install would supply its own kernels.
python=$(readlink -f "$native")
packages=$("$native" -c 'import os, pytest; print(os.path.dirname(pytest.__path__[0]))')

case $kind in
clang) options=(-DCMAKE_CXX_COMPILER=clang++) ;;
emulated) options=(-DCMAKE_CXX_COMPILER=clang++ "-DEMULATOR=$PWD/tests/kernels/emulated.h") ;;
arm)
  [ -d "$out/prefix" ] || micromamba create -yq -p "$out/prefix" --platform linux-aarch64 -c conda-forge python=3.11
  # On PyPI, later builds of torch for Arm need CUDA's libraries.
  [ -d "$out/packages" ] || "$native" -c 'import sys, tomllib
print(*(d for d in tomllib.load(sys.stdin.buffer)["project"]["dependencies"] if "torch" not in d), sep="\n")' < pyproject.toml |
    .venv/bin/pip install -q --target "$out/packages" --only-binary=:all: --python-version 3.11 \
      --platform=manylinux{2014,_2_{17..36}}_aarch64 -r /dev/stdin torch==2.10.0
  options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
    "-DPython_INCLUDE_DIR=$out/prefix/include/python3.11")
  python="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu $out/prefix/bin/python3.11"
  packages=$out/packages:$packages # pytest is pure Python, so it serves both processors
  ;;
esac

cmake -S kernels -B "$out/cmake" -G Ninja -DCMAKE_BUILD_TYPE=Release "${options[@]}" \
  "-DPython_EXECUTABLE=$native" "-Dnanobind_DIR=$("$native" -m nanobind --cmake_dir)"
cmake --build "$out/cmake"
rm -rf "$out/draftmesh_kernels"
cp -r kernels/draftmesh_kernels "$out"
rm -f "$out"/draftmesh_kernels/_cpu*.so
cp "$out"/cmake/_cpu*.so "$out/draftmesh_kernels/_cpu.so"

printf '#!/bin/sh\nPYTHONPATH=%s exec %s "$@"\n' "$out:$PWD:$PWD/tests:$packages" "$python" > "$out/python"
chmod +x "$out/python"
