#!/usr/bin/env bash
# Tests the libtorch adapter and the c10d backend, and trains the example on two ranks. It uses the
# libtorch inside PyTorch's package. With --build-only it stops before it runs anything.
set -euo pipefail
source "$(dirname "$0")/../python/environment.sh"
source "$root/tests/support/packages.sh"
install_packages g++ cmake doctest-dev libgloo-dev zlib1g-dev dataset-fashion-mnist
need torch

build=${GRADSYNC_LIBTORCH_BUILD:-$root/build/libtorch}
# Unoptimised, since it compiles in half the time and the arithmetic is libtorch's.
cmake -S "$root/tests/libtorch" -B "$build" -DCMAKE_BUILD_TYPE=None \
  "-DCMAKE_PREFIX_PATH=$(torch_folder)" >/dev/null
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}"
[[ ${1:-} != --build-only ]] || exit 0

export GLOO_SOCKET_IFNAME=lo
"$build/torch_test"

folder=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$folder"' EXIT
for rank in 0 1; do
  "$build/example/fashion_mnist" $rank 2 "$folder/store" >"$folder/$rank.log" &
done
wait -n && wait -n
grep -h accuracy "$folder"/*.log
awk '/test accuracy/ { found[$NF]++; last = $NF } END { exit !(found[last] == 2 && last > 0.85) }' \
  "$folder"/*.log || { echo "The ranks must have one accuracy, of over 85%." >&2 && exit 1; }
