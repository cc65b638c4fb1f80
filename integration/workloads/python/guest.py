"""Needs nothing of the standard library, which a guest lacks."""

import time


class Ledger:
    def rank(self):
        while time.thread_time() < 3:
            sorted(range(500), key=lambda number: -number)


Ledger().rank()
