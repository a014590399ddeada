# shellcheck shell=bash
# What the scripts share. Progress goes to stderr, so that stdout holds only results.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cache=${XDG_CACHE_HOME:-${HOME:-$root/build}/.cache}/collectives
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Debian packages. Of "a|b", either will do, and the first that apt offers is installed.
# Debian 12's two Boosts conflict with each other, so the one that is there stays.
build_packages=(g++ cmake ninja-build ccache 'libboost1.81-dev|libboost-dev' libcli11-dev libfmt-dev
  libfabric-dev libgloo-dev libhwy-dev libisal-dev nlohmann-json3-dev
  pkgconf libcurl4-openssl-dev libonig-dev libssl-dev libutf8proc-dev libsimdjson-dev zlib1g-dev)
# shellcheck disable=SC2034 # read by the scripts that source this file
test_packages=("${build_packages[@]}" 'libboost-context1.81-dev|libboost-context-dev' libgmock-dev libgmp-dev
  libgtest-dev python3)

say() { printf '==> %s\n' "$*" >&2; }

# skip WHAT: says that a script leaves out a check. CI sets SKIPPED_STEPS_FAIL, which ends the script instead.
skip() {
  say "Skipping $*"
  [[ -n ${SKIPPED_STEPS_FAIL:-} ]] || return 0
  say "That is an error, because SKIPPED_STEPS_FAIL is set"
  exit 1
}

is_installed() {
  local name
  for name in ${1//|/ }; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null) =~ (^|$'\n')installed ]] && return
  done
  return 1
}

first_offered() {
  local name
  for name in ${1//|/ }; do
    [[ $(LC_ALL=C apt-cache policy "$name") =~ Candidate:\ [0-9] ]] && break
  done
  echo "$name"
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

can_install() {
  command -v apt-get >/dev/null || return
  ((EUID == 0)) && return
  command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }
}

# Installs the packages that are missing. Where it cannot, it lists them and carries on, because they may
# have come from elsewhere; what is really absent then fails the step that needs it.
install_packages() {
  local package missing=() chosen=()
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if can_install; then
    say "Installing Debian packages: ${missing[*]//|/ or }"
    as_root apt-get -qq update >&2 || say "Could not update the package lists; trying the present ones"
    for package in "${missing[@]}"; do chosen+=("$(first_offered "$package")"); done
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=120 \
      --no-install-recommends install "${chosen[@]}" >&2 </dev/null && return
  fi
  say "Cannot install packages here (that takes apt, and root or sudo). Install these, or their equivalents:"
  echo "    apt-get install ${missing[*]%%|*}" >&2
}

# private_apt FOLDER [SETTING...]: prints the path of a configuration, for apt-get -c, with which apt keeps its
# state in that folder. The machine's packages, lists and architectures stay as they are.
private_apt() {
  local state=$1
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  printf '%s;\n' "Dir::State \"$state\"" "Dir::State::status \"$state/status\"" "Dir::Cache \"$state\"" \
    '#clear APT::Update::Post-Invoke' '#clear APT::Update::Post-Invoke-Success' "${@:2}" >"$state/apt.conf"
  echo "$state/apt.conf"
}

# python_environment NAME REQUIREMENT...: prints the path of a cached virtual environment that has them.
# With base_python set, it is made from that interpreter, and also sees its packages.
python_environment() {
  local folder=$cache/$1
  shift
  if [[ $(cat "$folder/requirements" 2>/dev/null) != "$*" ]] || ! "$folder/bin/python" -c ''; then
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    say "Installing Python packages into $folder: $*"
    "${base_python:-python3}" -m venv --clear ${base_python:+--system-site-packages} "$folder" >&2 || return
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@" >&2 || return
    echo "$*" >"$folder/requirements"
  fi
  echo "$folder"
}

# conda_environment NAME SPEC...: the same from conda-forge. Fails if it is not cached and cannot be made.
conda_environment() {
  local folder=$cache/$1
  shift
  if [[ $(cat "$folder/requirements" 2>/dev/null) != "$*" ]]; then
    command -v micromamba >/dev/null || return
    say "Installing from conda-forge into $folder: $*"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" \
      >&2 </dev/null || return
    echo "$*" >"$folder/requirements"
  fi
  echo "$folder"
}

# The oldest PyTorch that the backend supports, which CI tests it with.
pytorch_environment() { conda_environment pytorch python=3.11 pytorch-cpu=2.13; }

# arkworks, which blob_encoder is checked and timed against.
zksnake_environment() { python_environment zksnake zksnake==0.1.0; }

# build_programs [-DNAME=VALUE...] TARGET...: builds them in build/. A new tree is configured without the
# tests, so that it needs no GoogleTest; turning them on later changes no compiler flag.
build_programs() {
  local settings=(-DCOLLECTIVES_BUILD_TESTS=OFF)
  grep -qs '^COLLECTIVES_BUILD_TESTS:[A-Z]*=ON' "$root/build/CMakeCache.txt" && settings=()
  while [[ $1 == -D* ]]; do
    settings+=("$1")
    shift
  done
  install_packages "${build_packages[@]}"
  say "Building $*"
  cmake -S "$root" --preset release --log-level=WARNING "${settings[@]}" >/dev/null &&
    cmake --build "$root/build" --parallel "$jobs" --target "$@" >&2
}
