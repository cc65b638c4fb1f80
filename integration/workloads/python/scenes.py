"""The ways in which Python code comes to run."""

import asyncio
import contextlib
import hashlib
import threading

from oracle import probe


class Ledger:
    def __init__(self):
        probe()

    def rank(self):
        return sorted([1], key=lambda _: probe())

    def audit(self):
        def inner():
            return self, probe()

        return inner()

    @classmethod
    def open(cls):
        probe()

    @property
    def total(self):
        return probe()


class Warm:
    def __init__(self, is_last):
        if is_last:
            probe()


def entries():
    yield probe()


def delegate():
    yield from entries()


async def fetch():
    await asyncio.sleep(0)
    probe()


async def serve():
    await fetch()


@contextlib.contextmanager
def session():
    yield
    probe()


def größe():
    计算()


def 计算():
    𠮷()


def 𠮷():
    probe()


def recover():
    try:
        raise ValueError
    except ValueError:
        probe()


def without_gil():
    data = bytes(1 << 22)
    probe(work=lambda: hashlib.blake2b(data))


def descend(depth):
    return descend(depth - 1) if depth else probe()


def alternate(depth):
    return sorted([depth - 1], key=alternate)[0] if depth else probe()


ledger = Ledger()
ledger.rank()
ledger.audit()
Ledger.open()
ledger.total
# Once it is warm, a call of a class goes through a shim frame.
for turn in range(100):
    Warm(turn == 99)
list(delegate())
asyncio.run(serve())
with session():
    pass
größe()
recover()
descend(600)
alternate(200)
exec(compile("\n" * 70000 + "def far():\n" + " x = 1\n" * 3000 + " probe()\nfar()", "/généré/far.py", "exec"))
threads = [threading.Thread(target=target) for target in (without_gil, without_gil, recover)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
