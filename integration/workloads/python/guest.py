"""Imports next to nothing, since that is slow in a guest."""

import time


class Ledger:
    def rank(self):
        end = time.thread_time() + 1
        while time.thread_time() < end:
            sorted(range(500), key=lambda number: -number)


Ledger().rank()
