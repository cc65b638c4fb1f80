"""Sorts for ever, and writes one byte for each round, as rounds.c does."""

import os


def price(order: int) -> int:
    return order * 7919 % 977


def rank() -> None:
    sorted(range(5000), key=price)


while True:
    rank()
    os.write(1, b".")
