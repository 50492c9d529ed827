#!/usr/bin/env bash
# Builds the C trainer and runs it. --help lists its flags. It uses the gradsync that pkg-config
# finds, or else builds the C library and installs it into the build folder.
# GRADSYNC_BUILD_DIR names that folder (default: build-c in the checkout).
set -euo pipefail

here=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
root=$(cd "$here/../.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$root/build-c}

fail() {
  printf 'examples/c/run.sh: %s\n' "$1" >&2
  exit 1
}

command -v pkg-config >/dev/null || fail "pkg-config is missing. On Debian: apt-get install pkgconf"
if ! mkdir -p "$build" 2>/dev/null || [[ ! -w $build ]]; then
  fail "cannot write to $build. Set GRADSYNC_BUILD_DIR to another folder."
fi
build=$(cd "$build" && pwd)

build_library() {
  command -v cmake >/dev/null || fail "CMake is missing. On Debian: apt-get install cmake g++ make"
  [[ -d $build/prefix ]] || echo "Building the C library, once. That takes about a minute." >&2
  {
    cmake -S "$root" -B "$build/library" -DGRADSYNC_BUILD_C=ON -DGRADSYNC_BUILD_EXAMPLES=OFF \
      -DCMAKE_CXX_FLAGS_RELEASE=-O2 -DCMAKE_INSTALL_LIBDIR=lib &&
      cmake --build "$build/library" && cmake --install "$build/library" --prefix "$build/prefix"
  } >"$build/run-sh.log" 2>&1 || {
    tail -n 40 "$build/run-sh.log" >&2
    fail "the build failed. It needs CMake 3.21 and a C++20 compiler. The whole log is $build/run-sh.log"
  }
  export PKG_CONFIG_PATH=$build/prefix/lib/pkgconfig
}

build_trainer() {
  # Ranks that a launcher starts together share one build.
  if command -v flock >/dev/null; then flock 9; fi
  pkg-config --exists gradsync || build_library
  # pkg-config escapes spaces with backslashes, which read undoes.
  # shellcheck disable=SC2162
  read -a flags <<<"$(pkg-config --cflags --libs gradsync)"
  # shellcheck disable=SC2162
  read folder <<<"$(pkg-config --variable=libdir gradsync)"
  "${CC:-cc}" -std=c11 -O2 "$here/train.c" "$here/model.c" "${flags[@]}" -lm \
    -Xlinker -rpath -Xlinker "$folder" -o "$build/train.new"
  mv "$build/train.new" "$build/train"
}

build_trainer 9>"$build/run-sh.lock" </dev/null
exec "$build/train" "$@"
