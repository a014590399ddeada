# shellcheck shell=bash
# Builds vLLM for this machine's CPU from its makers' source, beside conda-forge's PyTorch.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Later releases refuse to start on x86 without triton-cpu, which neither PyPI nor conda-forge has.
vllm_version=0.32.0

# vllm_pip PREFIX VERSION ARGUMENT...: pip, with a setup.py that compiles nothing and calls itself VERSION. vLLM
# leaves out its optional Rust parts where it finds no compiler for them.
vllm_pip() {
  PIP_ROOT_USER_ACTION=ignore CARGO=false RUSTC=false VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$2 \
    "$1/bin/python" -m pip --quiet --disable-pip-version-check "${@:3}"
}

vllm_source() {
  local prefix=$1 source=$1/vllm-source
  rm -rf "$source"
  mkdir "$source"
  vllm_pip "$prefix" '' install 'setuptools<81' setuptools-scm setuptools-rust
  vllm_pip "$prefix" "$vllm_version" download --no-deps --no-build-isolation --no-binary vllm --dest "$source" \
    "vllm==$vllm_version"
  tar --extract --directory "$source" --strip-components 1 --file "$source/vllm-$vllm_version.tar.gz"
  # Without Triton, vLLM fails in its first step: the stand-in for one kernel has two parameters that the kernel lost.
  sed -i '/^def _compute_slot_mapping_kernel_impl/,/^def /{
    /^    block_size: int,/d; /BLOCKS_PER_KV_BLOCK/d; s/^        block_size,/        KV_CACHE_BLOCK_SIZE,/
  }' "$source/vllm/utils/cpu_triton_utils.py"
}

# Leaves out kernels that the tests' models do not reach, which are most of the compiler's work.
vllm_trim() {
  local source=$1/vllm-source
  sed -i -E 's/^(HEAD_DIMS_32 =).*/\1 [64]/; s/^(HEAD_DIMS_16 =|ISA_FOR_FP8 =).*/\1 []/' \
    "$source/csrc/cpu/generate_cpu_attn_dispatch.py"
  echo "target_precompile_headers($(vllm_kernels_target) PRIVATE <torch/all.h>)" >>"$source/cmake/cpu_extension.cmake"
  # Without AMX, these models use none of the kernels from SGLang. The bindings of one have a condition of their own.
  grep -qw amx_tile /proc/cpuinfo && return
  # shellcheck disable=SC2016 # a variable of CMake's
  sed -i '/SOURCES/s|${VLLM_EXT_SRC_SGL}|csrc/cpu/sgl-kernels/conv.cpp|' "$source/cmake/cpu_extension.cmake"
  sed -i '/^#if/s/defined(__AVX512BF16__)/0/' "$source/csrc/cpu/torch_bindings.cpp"
}

# Prints the one of vLLM's three x86 libraries that it loads on this CPU.
vllm_kernels_target() {
  if grep -qw avx512_bf16 /proc/cpuinfo; then
    echo _C
  elif grep -qw avx512f /proc/cpuinfo; then
    echo _C_AVX512
  else
    echo _C_AVX2
  fi
}

vllm_kernels() {
  local prefix=$1 target
  target=$(vllm_kernels_target)
  FETCHCONTENT_SOURCE_DIR_ONEDNN=$root/scripts/lib/vllm-onednn "$prefix/bin/cmake" -S "$prefix/vllm-source" \
    -B "$prefix/vllm-build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DVLLM_TARGET_DEVICE=cpu \
    -DVLLM_PYTHON_EXECUTABLE="$prefix/bin/python" -DCMAKE_CXX_COMPILER="$prefix/bin/g++" \
    -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_MAKE_PROGRAM="$prefix/bin/ninja" \
    -DCMAKE_CXX_FLAGS="-isystem $prefix/include" -DCMAKE_MODULE_LINKER_FLAGS="-L$prefix/lib" \
    -DCMAKE_INSTALL_RPATH="$prefix/lib" -DCMAKE_INSTALL_PREFIX="$("$prefix/bin/python" -c 'import site; print(site.getsitepackages()[0])')"
  "$prefix/bin/cmake" --build "$prefix/vllm-build" --parallel "$jobs" --target "$target"
  "$prefix/bin/cmake" --install "$prefix/vllm-build" --component "$target"
}

# The Python code alone. vLLM finds out from "+cpu" what it was built for.
vllm_package() {
  vllm_pip "$1" '' install --requirement "$1/vllm-source/requirements/common.txt"
  vllm_pip "$1" "$vllm_version+cpu" install --no-deps --no-build-isolation "$1/vllm-source"
}

# vllm_shm PREFIX: see bench/vllm_shm.cpp.
vllm_shm() {
  local prefix=$1 source=$root/bench/vllm_shm.cpp
  [[ $(vllm_kernels_target) == _C_AVX2 && $source -nt $prefix/lib/libvllm_shm.so ]] || return 0
  say "Building vLLM's shared-memory collectives for AVX2"
  "$prefix/bin/g++" -std=gnu++20 -O3 -DNDEBUG -DVLLM_CPU_EXTENSION -fopenmp -mf16c -mavx2 -fPIC -shared \
    -I"$prefix/vllm-source/csrc" -isystem "$prefix/include" -isystem "$prefix/include/torch/csrc/api/include" \
    "$source" -L"$prefix/lib" -ltorch_cpu -lc10 -o "$prefix/lib/libvllm_shm.so"
}

# Sets vllm_prefix to a cached environment that has vLLM.
install_vllm() {
  local step
  [[ $(uname -m) == x86_64 ]] || { say "Building vLLM is scripted only for x86-64" && return 1; }
  # vLLM needs GCC 12.3, and PyTorch's compiler uses the same one.
  vllm_prefix=$(conda_environment vllm python=3.11 pip pytorch-cpu=2.13 'torchvision=*=cpu*' gxx=14 cmake ninja \
    libnuma 'onednn=3.13=omp*') || { say "Cannot install from conda-forge, which takes micromamba" && return 1; }
  [[ $(cat "$vllm_prefix/vllm-version" 2>/dev/null) != "$vllm_version" ]] || return 0
  say "Building vLLM $vllm_version in $vllm_prefix, which takes some minutes"
  for step in vllm_source vllm_trim vllm_package vllm_kernels; do "$step" "$vllm_prefix" >&2; done
  echo "$vllm_version" >"$vllm_prefix/vllm-version"
}

# use_vllm [BUILD]: puts vLLM's Python on the PATH, where it finds the package in BUILD. The default is built here.
use_vllm() {
  local build=${1:-$root/build-vllm}
  ((EUID == 0)) || { say "This takes root, because vLLM runs in network namespaces" && return 1; }
  install_packages iproute2
  install_vllm
  if (($# == 0)); then
    install_packages "${test_packages[@]}"
    say "Building the Python package in $build"
    cmake -S "$root" --preset release -B "$build" --log-level=WARNING \
      -DCOLLECTIVES_PYTHON="$vllm_prefix/bin/python" >/dev/null
    cmake --build "$build" --parallel "$jobs" --target collectives_torch >&2
  fi
  export HF_HUB_DISABLE_PROGRESS_BARS=1 PATH=$vllm_prefix/bin:$PATH PYTHONPATH=$build/python:$root/bench
}
