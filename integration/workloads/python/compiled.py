"""Spends its time in code that numba has compiled, under `serve`."""

import os
import time

import numba


def mix(count: int) -> int:
    total = 0
    for step in range(count):
        total = (total * 31 + step) % 9973
    return total


def serve() -> None:
    end = time.thread_time() + float(os.environ.get("SECONDS", 0.5))
    while time.thread_time() < end:
        compiled(1_000_000)


compiled = numba.njit("int64(int64)")(mix)
serve()
