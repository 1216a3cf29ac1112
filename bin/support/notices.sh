#!/usr/bin/env bash
# Prints the licences of the code that the native libraries are built from.
set -euo pipefail
cd "$(dirname "$0")/../.."
cargo install --quiet --locked --debug --root .tools/licenses cargo-bundle-licenses@5.0.0 2>/dev/null
webp=$(cargo metadata --locked --format-version 1 | grep -o '"[^"]*/libwebp-sys-[^"/]*/Cargo.toml"' | tr -d '"')

cat <<'TEXT'
GpuMat's native libraries are built from the software below, and from Rust's standard library, which is
under the Apache License 2.0. They are based in part on the work of the Independent JPEG Group.

"NOT FOUND" marks a crate that names a licence but ships no copy of it. That licence's standard text applies.

libwebp, which the crate libwebp-sys holds:

TEXT
cat "$(dirname "$webp")"/vendor/{COPYING,PATENTS}
echo
RUST_LOG=error .tools/licenses/bin/cargo-bundle-licenses bundle-licenses --format toml --prefer MIT
