#!/usr/bin/env bash
# Usage: installed.sh BUILD_FOLDER LIBDIR
# An installed transport still looks for MPI or NCCL in the folder where the build found it.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cmake --install "$1/transports" --prefix "$scratch" >/dev/null

folders_of() {
  readelf --dynamic "$1" | sed -n 's/.*(R[UN]*PATH).*\[\(.*\)\]/\1/p' | tr : '\n' | sed -n '\|^/|p'
}

status=77 # skipped, if the libraries are all in the system's folders
for built in "$1"/lib/moe/moe_transport_*.so; do
  wanted=$(folders_of "$built")
  kept=$(folders_of "$scratch/$2/moe/${built##*/}")
  echo "${built##*/} looks in '$wanted', and once installed in '$kept'"
  [[ $kept == "$wanted" ]]
  if [[ $wanted ]]; then status=0; fi
done
exit "$status"
