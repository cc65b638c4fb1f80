"""Calls `counted` in a C library 10,000 times, as calls.c does."""

import ctypes

counted = ctypes.CDLL("./libcalls.so").counted


def often():
    counted()


def seldom():
    counted()


for call in range(10000):
    often() if call % 5 < 3 else seldom()
