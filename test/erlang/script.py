"""The script of gpu_mat_python_tests.erl."""

import os

state = {"init": None, "open": 0}


def setup(init):
    state["init"] = init


def get(key):
    return state[key]


def show(*args, **kwargs):
    return repr((args, kwargs))


def echo(value):
    return value


def variable(name):
    return os.environ.get(name)


def count(limit, fail=False):
    state["open"] += 1
    try:
        yield from range(limit)
        if fail:
            raise ValueError("héllo")
    finally:
        state["open"] -= 1


def are_none(rows):
    return [None if row is None else False for row in rows]


class Stack:
    def __init__(self, *items):
        self.items = list(items)

    def pop(self):
        return self.items.pop()

    def each(self):
        yield from self.items
