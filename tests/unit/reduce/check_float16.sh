#!/usr/bin/env bash
# Fails unless the kernels of every AVX target convert float16 with the CPU's instructions. The portable conversions
# give the same bits, so only the machine code can tell. It also covers the targets that this CPU cannot run.
# Usage: check_float16.sh OBJDUMP LIBRARY
set -euo pipefail

"$1" --disassemble --demangle --no-show-raw-insn "$2" | awk '
  /^[0-9a-f]+ <.*>:$/ {
    target = match($0, /N_AVX[0-9A-Z_]+/) ? substr($0, RSTART, RLENGTH) : ""
    if (target != "") targets[target]
  }
  /vcvtph2ps/ { ++widens[target] }
  /vcvtps2ph/ { ++narrows[target] }
  END {
    failed = !("N_AVX2" in targets)
    for (target in targets) {
      printf "%s: %d vcvtph2ps, %d vcvtps2ph\n", target, widens[target], narrows[target]
      if (!widens[target] || !narrows[target]) failed = 1
    }
    exit failed
  }'
