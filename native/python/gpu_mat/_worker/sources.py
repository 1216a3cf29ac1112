"""The user's own source files, as the first worker to start with them read them.

The pool hands them to each later worker. So a worker that replaces a dead one runs the code that
was loaded, whatever has happened to the files since. Only a reload reads them again.
"""

import importlib.util
import linecache
import os
import pathlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Self

_LIBRARY = os.path.dirname(os.__file__)


class _Loader(SourceFileLoader):
    """Never uses a cached .pyc, which misses an edit within the same second."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str | None) -> CodeType:
        code = compile(self.text, self.path, "exec", dont_inherit=True)
        # Tracebacks and `inspect` must show this text too.
        lines = [f"{it}\n" for it in importlib.util.decode_source(self.text).split("\n")]
        linecache.cache[self.path] = (len(self.text), None, lines, self.path)
        return code


class Sources:
    """In a `with` block, it finds the modules in `folder` and those of `package` for `import`."""

    def __init__(self, folder: str, package: str, files: dict[str, tuple[bytes, bytes]]) -> None:
        self.folder, self.package = folder, package
        # The path and the text, by the module's name.
        self.files = files

    def __enter__(self) -> Self:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        return self

    def __exit__(self, *_exception: object) -> None:
        sys.meta_path[:] = [it for it in sys.meta_path if it is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.files:
            return self.spec(name, os.fsdecode(self.files[name][0]))
        spec = PathFinder.find_spec(name, path, target)
        if (
            spec
            and isinstance(spec.loader, SourceFileLoader)
            and self._owns(name, spec.loader.path)
        ):
            return self.spec(name, spec.loader.path)
        return spec

    def spec(self, name: str, path: str) -> ModuleSpec:
        if name not in self.files:
            self.files[name] = os.fsencode(path), pathlib.Path(path).read_bytes()
        loader = _Loader(name, path, self.files[name][1])
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        return spec

    def _owns(self, name: str, path: str) -> bool:
        if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_LIBRARY):
            return False
        return name.partition(".")[0] == self.package or path.startswith(f"{self.folder}/")
