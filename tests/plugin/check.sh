#!/usr/bin/env bash
# Usage: check.sh BUILD_FOLDER
# Builds examples/plugin against an install, as a vendor would, and checks its kernel.
set -euo pipefail
example=$(dirname "$(realpath "$0")")/../../examples/plugin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/prefix" >/dev/null
cmake -S "$example" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$scratch/prefix" \
  -DCMAKE_C_FLAGS="-Wall -Werror" >/dev/null
cmake --build "$scratch/build" >/dev/null

export MOE_PLUGIN_PATH=$scratch/build MOE_BACKEND=example
moe=$scratch/prefix/bin/moe
"$moe" devices | grep -F 'the example device'
"$moe" check 'gather T=100 H=72' 'gather dtype=u8 T=19 H=5 align=8 pad=3' 'gather dtype=i64 shift=1'
"$moe" bench gather --shape 256,64,8,4,2 --window 10 | grep -F example.copy
for operand in weights slot_of_row offsets row_count; do
  if "$moe" check "gather +$operand" >"$scratch/declined" 2>&1; then exit 1; fi
  grep -F 'no kernel of example takes these arguments' "$scratch/declined"
done
