"""The package's version is that of the Cargo workspace, which the wheel's metadata has too."""

import tomllib
from pathlib import Path

import gpu_mat


def test_the_version_is_the_workspace_s():
    manifest = tomllib.loads((Path(__file__).parents[2] / "Cargo.toml").read_text())
    assert gpu_mat.__version__ == manifest["workspace"]["package"]["version"]
