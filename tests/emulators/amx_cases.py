"""What test_amx.py runs where there is AMX: `python amx_cases.py LIBRARY STATEMENTS`."""

import ctypes
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

tiles, random = ctypes.CDLL(sys.argv[1]), np.random.default_rng(0)


def ask():
    assert ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


def config(m=16, n=16, k=16, changes=()):
    """Tiles 0, 3 and 7 as C [m, n], A [m, k] and B [k, n], counted in 32-bit elements."""
    data = np.zeros(64, np.uint8)
    data[[0, 16, 22, 30, 48, 51, 55]] = 1, 4 * n, 4 * k, 4 * n, m, m, k
    for place, value in dict(changes).items():
        data[place] = value
    return data


def configure(**shape):
    tiles.configure(config(**shape).ctypes)


def product(instruction, c, a, b):
    """The instruction's result, from arrays whose rows are 64 bytes. Only the tile is written."""
    out = c.copy()
    tiles.load(c.ctypes, a.ctypes, b.ctypes, 64)
    getattr(tiles, instruction)()
    tiles.store(out.ctypes, 64)
    return out


def expected(c, a, b, m, n, k):
    group = a.shape[1] // 16
    columns = b.reshape(16, 16, group).transpose(0, 2, 1).reshape(-1, 16)
    result = c.astype(np.float64)
    result[:m, :n] += a[:m, : k * group].astype(np.float64) @ columns[: k * group, :n]
    return result


def bfloat16(x):
    return (np.asarray(x, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def products():
    for m, n, k in (16, 16, 16), (1, 1, 1), (5, 16, 8), (16, 3, 11):
        configure(m=m, n=n, k=k)
        for signs in "ss", "su", "us", "uu":
            c = random.integers(-(2**30), 2**30, (16, 16), np.int32)
            a, b = (
                random.integers(256, size=(16, 64)).astype({"s": "i1", "u": "u1"}[sign])
                for sign in signs
            )
            assert (product(f"tdpb{signs}d", c, a, b) == expected(c, a, b, m, n, k)).all()
        # Every sum of these is exact in float32, whatever its order.
        c, a, b = (np.float32(random.integers(-255, 256, (16, w)) / 8) for w in (16, 32, 32))
        out = product("tdpbf16ps", c, bfloat16(a), bfloat16(b))
        assert (out == expected(c, a, b, m, n, k)).all()


def subnormals():
    configure()
    c, tiny = np.zeros((16, 16), np.float32), np.float32(2.0**-130)
    for a, b in (tiny, 2.0**100), (2.0**-70, 2.0**-70):
        assert not product("tdpbf16ps", c, *(bfloat16(np.full((16, 32), x)) for x in (a, b))).any()
    assert tiny * np.float32(2) > 0  # the thread's own arithmetic keeps them


def addressing():
    source = random.integers(256, size=(16, 64), dtype=np.uint8)
    copy = np.zeros_like(source)
    tiles.copy(source.ctypes, copy.ctypes)
    assert (copy == source[::-1]).all()


def state():
    def current():
        data = np.ones(64, np.uint8)
        tiles.read_config(data.ctypes)
        return data

    ones = np.ones((16, 64), np.uint8)
    for clear in tiles.zero, configure:
        configure()
        tiles.load(ones.ctypes, ones.ctypes, ones.ctypes, 64)
        clear()
        out = ones.copy()
        tiles.store(out.ctypes, 64)
        assert not out.any()
    elsewhere(lambda: configure(m=2))
    assert (current() == config()).all()
    tiles.release()
    assert not current().any()


def elsewhere(function):
    return ThreadPoolExecutor(1).submit(function).result()


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(sys.argv[2])
