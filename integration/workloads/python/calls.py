"""Calls `counted` in a C library 10,000 times, as calls.c does."""

import ctypes
import time

counted = ctypes.CDLL("./libcalls.so").counted


def often():
    counted()


def seldom():
    counted()


# Python starts so fast that on a busy machine the calls could begin before the agent has attached.
time.sleep(0.3)
for call in range(10000):
    often() if call % 5 < 3 else seldom()
