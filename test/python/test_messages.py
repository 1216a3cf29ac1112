"""`dumps` and `loads`. test/cluster/message_test.exs has the round trips through Elixir."""

import collections
import dataclasses
import enum
import os
import random
import signal
import subprocess
import sys
import threading
import types

import msgpack
import numpy as np
import pytest
from test_mat import on_device
from test_numpy import fails, noise

import gpu_mat
from gpu_mat import dumps, loads


@dataclasses.dataclass
class Box:
    corner: object
    score: object


def handles():
    return gpu_mat.stats()["handles"]


def nested(depth):
    return [nested(depth - 1)] if depth else None


def test_values_of_other_types_arrive_as_plain_ones():
    pair = collections.namedtuple("Pair", "x y")
    reordered = collections.OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    sent = [
        Box(pair(1, 2), np.float32(0.5)),
        types.MappingProxyType({(1, "a"): np.uint64(2**64 - 1)}),
        reordered,
        [np.True_, np.str_("é"), bytearray(b"\xff"), enum.IntEnum("Level", "LOW").LOW],
    ]
    expected = [
        {"corner": (1, 2), "score": 0.5},
        {(1, "a"): 2**64 - 1},
        {"b": 2, "a": 1},
        [True, "é", b"\xff", 1],
    ]
    assert repr(loads(memoryview(dumps(sent)))) == repr(expected)


def test_every_array_arrives_as_a_mat_in_its_place(device):
    values = noise("int16")
    mat = on_device(values)
    arrays = [values, values[:0], values[1, 2, 3, ...], mat, mat, mat[1], memoryview(values)]
    for memory in "default", "vmm":
        data = dumps({"all": [(it, (index,)) for index, it in enumerate(arrays)]}, memory=memory)
        value, mats = gpu_mat._native.loads_with_mats(data, None, None)
        assert value == {"all": [(it, (index,)) for index, it in enumerate(mats)]}
        assert [(it.shape, it.tobytes()) for it in mats] == [
            (it.shape, it.tobytes()) for it in arrays
        ]
        assert mats[3].device == device and handles() == 0
        fails("expired", loads, data)


def test_a_tensor_that_has_gradients_is_sent(device):
    torch = pytest.importorskip("torch")
    scores = torch.ones(3, requires_grad=True, device=device.replace("host", "cpu")) * 2
    assert torch.from_dlpack(loads(dumps({"scores": scores}))["scores"]).tolist() == [2, 2, 2]


def test_the_msgpack_library_reads_and_writes_messages():
    def extension(code, payload):
        return gpu_mat.open(payload).tobytes() if code == 1 else tuple(unpack(payload))

    def unpack(data):
        return msgpack.unpackb(data, ext_hook=extension)

    sent = {"ids": (np.arange(3, dtype="u1"), (-1.5,)), "rest": [None, b"x", 2**63]}
    assert unpack(dumps(sent)) == {**sent, "ids": (b"\0\1\2", (-1.5,))}
    written = [msgpack.ExtType(1, gpu_mat.share(b"ab")), msgpack.ExtType(2, b"\x91\x07"), 0.5]
    mat, *rest = loads(msgpack.packb(written, use_single_float=True))
    assert (mat.tobytes(), rest) == (b"ab", [(7,), 0.5])


def test_importing_the_package_and_sending_plain_values_loads_no_array_library():
    code = """import sys, types, gpu_mat
gpu_mat.loads(gpu_mat.dumps(types.MappingProxyType({1: memoryview(b'a')})))
assert not {'numpy', 'torch', 'msgpack'} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("bad", "kind", "words"),
    [
        ({1, 2}, TypeError, ": a message has no value of type set"),
        (Box(0, [1j]), TypeError, r"\['score'\]\[0\]: .* complex"),
        (np.datetime64(1, "ns"), TypeError, ": .* datetime64"),
        (np.zeros(2, object), TypeError, ": GpuMat has no dtype object"),
        (np.ma.array([1], mask=True), ValueError, ": .* masked"),
        (2**64, ValueError, ": .* 64 bits"),
        (-(2**63) - 1, ValueError, ": .* 64 bits"),
        ("\ud800", ValueError, ": .* surrogate"),
        ({memoryview(b"a"): 1}, TypeError, ": a key"),
        ({("a",): 1, (b"a",): 2}, ValueError, ": .* arrive as one"),
        ({float("nan"): 1, np.float32("nan"): 2}, ValueError, ": .* arrive as one"),
        ((0,) * 65_536, ValueError, ": .* 65535 items"),
        (cycle(), ValueError, r".*\.\.\.: .* 100 levels"),
        ([[None] * 4_000] * 4_000, ValueError, ".* 10000000 values"),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_late_bad_value_is_named_and_nothing_is_shared(bad, kind, words):
    with gpu_mat.empty(4, "uint8") as mat:
        with pytest.raises(kind, match=r"^cannot send value\[2\]\['late'\]" + words):
            dumps([mat, noise(), {"late": bad}], move=True)
        assert handles() == 0 and len(mat.tobytes()) == 4


def test_a_move_takes_all_the_mats_or_none():
    first, second, gone = (gpu_mat.empty(4, "uint8") for _ in range(3))
    gone.release()
    assert "value[1]" in fails("released", dumps, [first, gone], move=True).message
    tensor = second.__dlpack__()
    fails("shared", dumps, [first, noise(), second], move=True)
    del tensor
    with gpu_mat.open(gpu_mat.share(b"abc")) as reader:
        fails("read_only", dumps, [first, second, reader], move=True)
    assert handles() == 0
    moved = loads(dumps([first, second, second[1:], first, noise()], move=True))
    assert [it.access for it in moved] == ["write"] * 5
    fails("released", first.tobytes)
    fails("released", second.tobytes)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "middle"),
        (b"\xc1", "not MessagePack"),
        (b"\x01\x02", "1 bytes follow"),
        (b"\xdd\xff\xff\xff\xff", "middle"),
        (b"\xdb\xff\xff\xff\xff", "middle"),
        (b"\xa1\xff", "UTF-8"),
        (b"\xd4\x07\x00", "extension type 7"),
        (b"\xd4\x02\x00", "one array"),
        (b"\xd5\x02\x90\x00", "one array"),
        (b"\x81\x90\x00", "a key"),
        (b"\x81\xd5\x02\x91\x80\x00", "a key"),
        (b"\x82\x01\x00\xc3\x00", "same key"),
        (b"\x91" * 100_000, "100 levels"),
        (b"\xdd\x00\x98\x96\x80" + bytes(10_000_000), "10000000 values"),
        (b"\xc7\x05\x02\xdd\x00\x01\x00\x00", "65535 items"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_bytes_that_are_no_message_are_refused(data, words):
    assert words in fails("invalid_message", loads, data).message


def test_values_at_the_limits_pass_and_a_longer_message_does_not():
    for value in nested(100), (0,) * 65_535:
        assert loads(dumps(value)) == value
    with pytest.raises(ValueError, match="100 levels"):
        dumps(nested(101))
    huge = bytes(2**30 + 1)
    assert "1073741824 bytes" in fails("invalid_message", loads, huge).message
    with pytest.raises(ValueError, match="1073741824 bytes"):
        dumps(huge)


OWNER = """
send(gpu_mat.dumps({"a": memoryview(b"abc"), "b": (memoryview(b"de"), 1.5, "end")}))
receive()
"""


def test_a_failed_read_uses_no_open(python):
    data, spent = python(OWNER).receive(), dumps(noise())
    loads(spent)
    for end in range(len(data)):
        fails("invalid_message", loads, data[:end])
    fails("expired", loads, b"\x92" + data + spent)
    fails("invalid_handle", loads, b"\x92" + data + spent[:-1] + bytes([spent[-1] ^ 1]))
    fails("invalid_message", loads, b"\x82\x01" + data + b"\x01\x00")
    assert loads(data)["b"][0].tobytes() == b"de"


def test_random_damage_gives_a_value_or_an_error():
    chance, refused = random.Random(1), 0
    data = dumps({"a": [1, -200, 2.5, ("é", (b"b", None))], (1, 2): {"c": 2**40}})
    for _ in range(5_000):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        try:
            loads(damaged)
        except gpu_mat.Error as error:
            assert error.reason in ("invalid_message", "invalid_handle")
            refused += 1
    assert 1_000 < refused < 5_000


def test_ctrl_c_while_an_owner_is_stopped_leaves_everything_as_it_was(python, eventually):
    def interrupted(call, *args, **options):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call(*args, **options, timeout=None)

    def succeeds(data):
        try:
            return results.append(loads(data)) is None
        except gpu_mat.Error:
            return False

    owner, results = python(OWNER), []
    data = b"\x92" + dumps(noise()) + owner.receive()
    owner.pause()
    interrupted(loads, data)
    owner.resume()
    eventually(lambda: succeeds(data))
    owner.pause()
    interrupted(dumps, [noise(), results[0][1]["a"]], opens=2)
    owner.resume()
    eventually(lambda: handles() == 0)
