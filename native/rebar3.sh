# rebar3 runs this in the package's folder before it compiles src/. Mix builds the Elixir modules and
# the native library, and they are copied to where rebar3 keeps the application.
set -eu

app=$REBAR_DEPS_DIR/gpu_mat
[ ! -d "$REBAR_CHECKOUTS_DIR/gpu_mat" ] || app=$REBAR_CHECKOUTS_OUT_DIR/gpu_mat
built=$app/_build/prod/lib/gpu_mat

# Mix would take a priv/ beside mix.exs for a source. And writing in place would crash the nodes that
# have the old library loaded.
rm -rf "$app/priv" "$app"/ebin/Elixir.*.beam
MIX_ENV=prod MIX_BUILD_PATH=$app/_build/prod mix compile
mkdir -p "$app/ebin"
cp "$built"/ebin/Elixir.*.beam "$app/ebin"
cp -R "$built/priv" "$app/priv"
