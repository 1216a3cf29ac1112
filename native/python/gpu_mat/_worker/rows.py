"""A batch's arguments and its result. lib/gpu_mat/python/rows.ex joins the one and cuts the other."""

from typing import Any

from gpu_mat import _native, _values
from gpu_mat._worker import faults

# The keys and indices that lead to a value.
_Path = list[object]
# The list that has it, its row, and what `faults.describe` gives.
_Failure = tuple[_Path, int, str, str]


def make_writable(value: Any) -> None:
    """Lets the script write to the mats of a lone call that a batch would have joined, as it may to
    any batch."""
    if isinstance(value, _native.Mat):
        if value.ndim:
            _native.copy_on_use(value)
    elif isinstance(value, (tuple, dict)):
        for it in value.values() if isinstance(value, dict) else value:
            make_writable(it)


def marked(result: object) -> tuple[object, list[_Path], list[_Failure]]:
    """The result with None for each exception among its rows, the paths of its `for_all` values, and
    those exceptions."""
    for_all: list[_Path] = []
    failures: list[_Failure] = []
    return _mark(result, [], for_all, failures), for_all, failures


def _mark(value: object, path: _Path, for_all: list[_Path], failures: list[_Failure]) -> object:
    if isinstance(value, list):
        if not any(issubclass(kind, BaseException) for kind in set(map(type, value))):
            return value
        failed = [(row, it) for row, it in enumerate(value) if isinstance(it, BaseException)]
        # The script may have caught an error after which no row can succeed.
        caught = next((it for _, it in failed if it.__traceback__), None)
        if caught and faults.cuda_breakage(caught):
            raise caught
        failures.extend((path, row, *faults.describe(it)) for row, it in failed)
        return [None if isinstance(it, BaseException) else it for it in value]
    if isinstance(value, _values.ForAll):
        for_all.append(path)
        return value.value
    if isinstance(value, tuple):
        return tuple(_mark(it, [*path, at], for_all, failures) for at, it in enumerate(value))
    if (fields := _values.fields(value)) is not None:
        return {key: _mark(it, [*path, key], for_all, failures) for key, it in fields.items()}
    return value
