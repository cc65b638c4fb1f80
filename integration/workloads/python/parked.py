"""Keeps each of its threads under a stack of its own for ever. Only the first one runs."""

import threading
import time

from oracle import probe

FOR_EVER = 10**9


def park():
    return probe(FOR_EVER, lambda: time.sleep(FOR_EVER / 1000))


class Ledger:
    def rank(self):
        return sorted([1], key=lambda _: park())

    @classmethod
    def größe(cls):
        return list(delegate())


def entries():
    yield park()


def delegate():
    yield from entries()


def descend(depth):
    return descend(depth - 1) if depth else probe(FOR_EVER)


print("stacks\t3", flush=True)
for scene in (Ledger().rank, Ledger.größe):
    threading.Thread(target=scene).start()
descend(2)
