"""The functions that bench/concurrency.exs calls."""

from collections.abc import AsyncIterator, Iterator


def echo(value: int) -> int:
    return value


async def echo_async(value: int) -> int:
    return value


def count(limit: int) -> Iterator[int]:
    yield from range(limit)


async def count_async(limit: int) -> AsyncIterator[int]:
    for number in range(limit):
        yield number


class Echo:
    def echo(self, value: int) -> int:
        return value
