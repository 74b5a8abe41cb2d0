#!/usr/bin/env bash
# Usage: check.sh BUILD_FOLDER LIBDIR
# Installs libmoe, moves the install, and uses it as another project would.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
root=$here/../..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/moved
lib=$prefix/$2

cmake --install "$1" --prefix "$scratch/first" >/dev/null
mv "$scratch/first" "$prefix"
cd "$scratch"
export MOE_BACKEND=cpu PKG_CONFIG_PATH=$lib/pkgconfig
read -ra cflags <<<"-Wall -Wextra -Werror $(pkg-config --cflags moe)"
read -ra libs <<<"$(pkg-config --libs moe) -Wl,-rpath,$lib -lm"

echo "The command finds the plugins beside it"
"$prefix/bin/moe" devices --json | grep -F "$prefix/"

echo "Only moe_* symbols are exported, and core needs only the C library"
nm --dynamic --defined-only --print-file-name "$lib/libmoe.so" "$lib"/moe/*.so >symbols
if grep -v ' moe_[a-z0-9_]*$' symbols; then exit 1; fi
if readelf --dynamic "$lib/libmoe.so" | grep NEEDED | grep -Ev '\[(libc|libm|libdl|ld-)[.l]'; then
  exit 1
fi

echo "Each header stands alone, in C and in C++"
for header in "$prefix"/include/moe/*.h; do
  echo "#include <moe/${header##*/}>" | tee header.c >header.cpp
  cc -std=c11 -pedantic -fsyntax-only "${cflags[@]}" header.c
  c++ -std=c++11 -pedantic -fsyntax-only "${cflags[@]}" header.cpp
done

echo "Programs build with the CMake package and with pkg-config"
cmake -S "$here/consumer" -B consumer -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build consumer >/dev/null
cc "${cflags[@]}" "$root/examples/layer.c" "${libs[@]}" -o from_c
c++ "${cflags[@]}" "$here/consumer/main.cpp" "${libs[@]}" -o from_cpp
for folder in consumer .; do
  "$folder/from_c" | grep -F '1.349 -1.349, 6.565 -6.565'
  "$folder/from_cpp"
done

echo "The manual's C samples compile, and its programs run"
mkdir samples
awk '/^```/ { page = FILENAME; sub(".*/", "", page)
              sample = $0 == "```c" ? "samples/" page "-line-" FNR ".c" : ""; next }
     sample { print > sample }' "$root"/*.md "$root"/docs/*.md
for sample in samples/*.c; do
  echo "$sample"
  cc "${cflags[@]}" -Wno-unused-function -c "$sample" -o sample.o
  if grep -q '^int main' "$sample"; then
    cc sample.o "${libs[@]}" -o sample
    ./sample
  fi
done
