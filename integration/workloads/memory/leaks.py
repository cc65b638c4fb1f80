import itertools
import sys

cache = []


def leak():
    # Small enough for Python's own allocator, with the object's header.
    for _ in itertools.repeat(None, 40_000):
        cache.append(bytes(500 - 33))
    for _ in itertools.repeat(None, 18_000):
        cache.append(bytes(10_000 - 33))


def churn():
    for _ in itertools.repeat(None, 40_000):
        bytes(50_000 - 33)


def arrays():
    import numpy

    for _ in range(100):
        cache.append(numpy.ones(250_000))


if sys.argv[1:] == ["numpy"]:
    arrays()
else:
    leak()
    churn()
