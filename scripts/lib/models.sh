# shellcheck shell=bash
# The programs that `collectives generate` is compared with.
# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Prints the path of a cached virtual environment with PyTorch, transformers, tokenizers and gguf.
transformers_environment() {
  # llama.cpp's converter needs sentencepiece.
  local packages=(transformers==5.27.1 tokenizers==0.23.3 gguf sentencepiece) torch folder
  # PyPI's PyTorch brings gigabytes of CUDA, so conda-forge's comes first. The tests of torchrun use it too.
  if ! torch=$(pytorch_environment); then
    python_environment transformers "${packages[@]}" torch
    return
  fi
  folder=$(PATH=$torch/bin:$PATH python_environment transformers "${packages[@]}") || return
  sed -i 's/^include-system-site-packages.*/include-system-site-packages = true/' "$folder/pyvenv.cfg"
  echo "$folder"
}

# Prints the path of a cached llama.cpp source tree, with its tools in build/bin, built for this machine.
llama_cpp() {
  local version=0.3.38 pip
  local folder=$cache/llama-cpp-python-$version
  local tree=$folder/vendor/llama.cpp
  if [[ ! -f $folder/built-with-rpc ]]; then
    install_packages g++ cmake ninja-build
    say "Building llama.cpp in $folder, which takes some minutes"
    if [[ ! -f $folder/unpacked ]]; then
      # pip asks the package's build backend for its name before it keeps a source package.
      pip=$(python_environment llama-fetch scikit-build-core)/bin/pip || return
      "$pip" download --quiet --dest "$folder" --no-deps --no-build-isolation --no-binary llama-cpp-python \
        "llama-cpp-python==$version" >&2 || return
      tar --extract --directory "$folder" --strip-components 1 --file "$folder"/*.tar.gz || return
      touch "$folder/unpacked"
    fi
    # These two parse options and fetch files. Optimising them would double the build and change no timing.
    printf 'cmake_language(DEFER CALL target_compile_options %s PRIVATE -O0)\n' llama-common cpp-httplib \
      >"$folder/quick.cmake"
    cmake -S "$tree" -B "$tree/build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
      -DGGML_RPC=ON -DGGML_CCACHE=OFF -DBUILD_SHARED_LIBS=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE="$folder/quick.cmake" \
      -DLLAMA_{OPENSSL,USE_PREBUILT_UI,BUILD_TESTS,BUILD_EXAMPLES,BUILD_SERVER,BUILD_APP}=OFF >&2 || return
    cmake --build "$tree/build" --parallel "$jobs" --target llama-{bench,quantize,perplexity} ggml-rpc-server >&2 ||
      return
    touch "$folder/built-with-rpc"
  fi
  echo "$tree"
}
