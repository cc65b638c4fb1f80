"""Needs nothing of the standard library, which a guest lacks."""

import time


class Ledger:
    def rank(self):
        end = time.thread_time() + 2.5
        while time.thread_time() < end:
            sorted(range(500), key=lambda number: -number)


Ledger().rank()
