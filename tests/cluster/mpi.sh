#!/usr/bin/env bash
# Usage: mpi.sh MOE OTHER_BACKEND SHORT_PARTS_FOLDER [CASE_FOLDER]
# Runs the moe command under mpirun, with ranks on cpu and on one other backend.
set -euo pipefail
moe=$1 other=$2 short_parts=$3 more_cases=${4:-}
launch=$(dirname "$(realpath "$0")")/launch
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"

# expect STATUS WORDS BACKENDS PROGRAM...
expect() {
  local status=0
  timeout 300 "$launch" "${@:3}" >log 2>&1 || status=$?
  if [[ $status != "$1" ]] || ! grep -Eq -- "$2" log; then
    echo "Expected status $1 and '$2' from: ${*:3}"
    echo "Got status $status and:"
    cat log
    exit 1
  fi
}

mkdir own other
MOE_BACKEND=cpu "$moe" check --record own \
  "layer dtype=f32 T=23 H=12 I=8 E=6 K=3 +b1 +b2 +router_bias transposed=1" \
  "layer dtype=bf16 T=2 H=16 I=8 E=2 K=2" "layer dtype=f32 T=9 H=8 I=4 E=5 K=2 -h" \
  "experts dtype=f32 T=19 H=8 I=4 E=5 K=3 ragged=1 unrouted=20" \
  "experts dtype=f16 T=0 H=8 I=4 E=3 K=2" "experts dtype=f32 T=30 H=8 I=4 E=8 K=2 routing=hot" >log
MOE_BACKEND=cpu "$moe" check --record other "route T=4 E=4 K=2" >log
shopt -s nullglob
cases=(own/* "$more_cases"/{experts,layer}-*.safetensors)
((${#cases[@]} >= 6))
run=("$moe" run --transport mpi)

echo "${#cases[@]} cases on 1 to 4 ranks"
for ranks in cpu "$other,cpu" "cpu,$other,cpu" "cpu,$other,$other,cpu"; do
  expect 0 "^${#cases[@]} of ${#cases[@]} passed" "$ranks" "${run[@]}" "${cases[@]}"
done

echo "Messages in several parts give the same result file"
expect 0 "1 of 1 passed" cpu,cpu "${run[@]}" "${cases[-1]}" -o whole
MOE_PLUGIN_PATH=$short_parts expect 0 "1 of 1 passed" cpu,cpu "${run[@]}" "${cases[-1]}" -o parts
cmp whole parts

echo "With every expert chosen, a token makes one trip in place of four"
bench=("$moe" bench --transport mpi --shape "16,1000,4,8,8" --dtype f32)
expect 0 "4\+4 experts; sent 0.258 MB, where one row per slot is 1.024 MB" cpu,cpu \
  "${bench[@]}" --window 0 forward backward inference

echo "Mistakes"
expect 2 "rank 1: .*moe_backend_absent.so" cpu,absent "${run[@]}" "${cases[0]}"
expect 2 "is of kind route" cpu,cpu "${run[@]}" other/*
expect 2 "moe_transport_pigeon.so" cpu,cpu "$moe" run --transport pigeon "${cases[0]}"
# shellcheck disable=SC2016 # each rank's own shell expands these
{
  cp "${cases[0]}" only-on-0
  expect 2 "only-on-1: rank 1: " cpu,cpu sh -c '"$@" only-on-$OMPI_COMM_WORLD_RANK' - "${run[@]}"
  expect 2 "ranks disagree on H" cpu,cpu \
    sh -c '"$@" --set H=1$OMPI_COMM_WORLD_RANK' - "${bench[@]}"
  echo "A rank that dies ends the job"
  expect 137 "non-zero (exit code|status)|exited on signal" cpu,cpu \
    sh -c 'exec timeout --foreground -s KILL $((2 * OMPI_COMM_WORLD_RANK)) "$@"' - \
    "${bench[@]}" --window 600000
}
