#!/usr/bin/env bash
# Builds the previous version from git history into .tools/previous, for the
# tests in test/cluster/previous. The folder holds its NIF, its Python package, and the source of
# its Elixir modules, which the test compiles with whichever Elixir runs it. So the folder can be
# copied to a machine without git or cargo, and named there in GPU_MAT_TEST_PREVIOUS.
set -euo pipefail
cd "$(dirname "$0")/../.."
. bin/support/setup.sh

commit=3d5bab898a9f8ec50790a4fa5a6d38a8148f9302
folder=$tools/previous

skip() {
  echo "Not building the previous version: $*."
  exit 0
}

[ -z "${GPU_MAT_TEST_PREVIOUS:-}" ] || exit 0
[ "$(cat "$folder/commit" 2>/dev/null)" != "$commit" ] || exit 0
have cargo || skip "cargo is not on PATH"
git cat-file -e "$commit^{commit}" 2>/dev/null || skip "git has no commit ${commit:0:7} here"

echo "Building the previous version (${commit:0:7}) into .tools/previous"
mkdir -p "$tools"
work=$(mktemp -d "$tools/previous.XXXXXX")
trap 'rm -rf "$work"' EXIT
git archive "$commit" | tar -x -C "$work"

# A copy of this tree's build saves compiling the third-party crates again. The build folder itself
# cannot be shared: cargo gives both versions of our own crates the same file names, and would take
# one for the other. For the same reason it must forget them in the copy.
built=$work/target/release
mkdir -p "$built"
for part in "${CARGO_TARGET_DIR:-target}"/release/{.fingerprint,build,deps}; do
  [ ! -d "$part" ] || cp -a "$part" "$built"
done
rm -rf "$built"/{.fingerprint,build}/gpu_mat_* "$built"/deps/*gpu_mat_*

# As this tree builds them, so that the third-party crates get the same features.
build_native --manifest-path "$work/Cargo.toml" --target-dir "$work/target"

mkdir -p "$work"/result/site
cp -r "$work"/{lib,mix.exs} "$built/libgpu_mat_nif.so" "$work/result"
(cd "$work" && cp -r --parents native/{compiler.exs,core/src/array,python/{launch.py,gpu_mat}} result)
cp -r "$work/native/python/gpu_mat" "$work/result/site"
cp "$built/libgpu_mat_python.so" "$work/result/site/gpu_mat/_native.abi3.so"
echo "$commit" >"$work/result/commit"
rm -rf "$folder"
mv "$work/result" "$folder"
