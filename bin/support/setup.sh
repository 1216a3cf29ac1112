# Finds or installs what the scripts in bin/ need. Sourced from the project's root.

tools=$PWD/.tools

have() { command -v "$1" >/dev/null 2>&1; }

have_gpu() { nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; }

# Whether python3 has these modules. It does not import them, which takes seconds for PyTorch.
have_modules() {
  python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
    "$@" 2>/dev/null
}

fail() {
  echo "$*" >&2
  exit 1
}

apt_install() {
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# Puts the newest supported Elixir first on PATH. It is installed under .tools/.
use_newest_elixir() {
  if [ ! -x "$tools/elixir/bin/mix" ]; then
    have micromamba || fail "Elixir 1.19 is installed with micromamba, which is not on PATH."
    echo "Installing Elixir 1.19 from conda-forge into .tools/elixir"
    micromamba create -y -q -p "$tools/elixir" -c conda-forge elixir=1.19.5 'erlang=28.*'
  fi
  export PATH="$tools/elixir/bin:$PATH"
}

# Without it, libjpeg is built with no vector code for x86-64, and takes twice as long.
need_nasm() { have nasm || [ "$(uname -m)" != x86_64 ] || ! have cargo || ! have apt-get || apt_install nasm; }

need_elixir() {
  need_nasm
  # The VM warns about any locale that is not UTF-8.
  [[ ${LC_ALL:-${LANG:-}} =~ [Uu][Tt][Ff]-?8 ]] || export LC_ALL=C.UTF-8
  have mix && return
  [ -x "$tools/elixir/bin/mix" ] || echo "Elixir is missing."
  if [ -x "$tools/elixir/bin/mix" ] || have micromamba; then
    use_newest_elixir
  elif have apt-get; then
    echo "Installing Elixir with apt-get"
    apt_install elixir
  else
    fail "Install Elixir 1.14 or later (https://elixir-lang.org/install.html) and run this again."
  fi
}

new_venv() {
  have_modules ensurepip || apt_install python3-venv
  python3 -m venv "$1"
}

# Puts a Python with the packages that file $2 lists first on PATH. It is installed in .tools/$1.
use_venv() {
  if ! cmp -s "$2" "$tools/$1/requirements.txt"; then
    echo "Installing $2 into .tools/$1"
    new_venv "$tools/$1"
    "$tools/$1/bin/pip" install -q -r "$2"
    cp "$2" "$tools/$1/requirements.txt"
  fi
  export PATH="$tools/$1/bin:$PATH"
}

# Puts the program $1 from conda-forge on PATH. It is installed under .tools/.
use_program() {
  [ -x "$tools/$1/bin/$1" ] || micromamba create -y -q -p "$tools/$1" -c conda-forge "$1"
  export PATH="$PATH:$tools/$1/bin"
}

need_python_tools() { use_venv python bin/support/requirements.txt; }

# Zig compiles and links for other CPUs, and for an older glibc.
need_cross_tools() { use_venv cross bin/support/cross-requirements.txt; }

# Puts a Python with PyTorch for the CPU first on PATH. It has all that the tests use, too.
use_cpu_torch() {
  local packages=(python=3.12 pytorch-cpu torchvision timm transformers psutil safetensors pytest pip)
  if [ "$(cat "$tools/torch/packages" 2>/dev/null)" != "${packages[*]}" ]; then
    have micromamba || fail "PyTorch is installed with micromamba, which is not on PATH."
    echo "Installing PyTorch from conda-forge into .tools/torch"
    rm -rf "$tools/torch"
    micromamba create -y -q -p "$tools/torch" -c conda-forge "${packages[@]}"
    # conda-forge's OpenCV would bring Qt and FFmpeg with it.
    "$tools/torch/bin/pip" install -q --root-user-action ignore msgpack opencv-python-headless
    echo "${packages[*]}" >"$tools/torch/packages"
  fi
  export PATH="$tools/torch/bin:$PATH"
  have_modules av || pip install -q --root-user-action ignore av
}

# Makes python3 one with PyTorch and timm: the user's own, or one that is installed under .tools/.
need_torch() {
  have_modules torch timm && return
  if ! have_gpu && have micromamba; then
    use_cpu_torch
    return
  fi
  if [ ! -e "$tools/pip-torch/complete" ]; then
    echo "Installing PyTorch with pip into .tools/pip-torch. With its CUDA libraries it takes some GB."
    new_venv "$tools/pip-torch"
    "$tools/pip-torch/bin/pip" install -q torch torchvision timm
    touch "$tools/pip-torch/complete"
  fi
  export PATH="$tools/pip-torch/bin:$PATH"
}

# Builds the NIF and the Python extension just as native/compiler.exs does. With other packages or
# variables, as maturin has, cargo would compile them again at each change of tool.
build_native() {
  PYO3_NO_PYTHON=1 cargo build --release --locked --quiet -p gpu_mat_nif -p gpu_mat_python "$@"
}

# Makes the Python package in .tools/site, and lets python3 import it. That is the user's own
# python3, with its PyTorch, CuPy or JAX, if it has what the tests need. Without cargo, the extension
# is the one beside GPU_MAT_NIF; without that too, python3 keeps whatever package it has.
need_python_package() {
  local target=${CARGO_TARGET_DIR:-target} extension
  if have cargo; then
    build_native --target-dir "$target"
    extension=$target/release/libgpu_mat_python.so
  else
    extension=$(dirname -- "${GPU_MAT_NIF:-.}")/libgpu_mat_python.so
    [ -f "$extension" ] || return 0
  fi
  rm -rf "$tools/site"
  mkdir -p "$tools/site"
  cp -r native/python/gpu_mat "$tools/site"
  cp -- "$extension" "$tools/site/gpu_mat/_native.abi3.so"
  # A host without cargo may have no network either. Its tests skip what python3 lacks.
  if have cargo; then have_modules PIL cv2 msgpack numpy pytest || need_python_tools; fi
  export PYTHONPATH="$tools/site${PYTHONPATH:+:$PYTHONPATH}"
}
