"""Python over C over Python: `serve`, `rank`, the sorting of a list, and `weigh`."""

import os
import time


def weigh(row):
    total = 0
    for column in range(20000):
        total = (total + column * row) % 9973
    return total


def rank(rows):
    return sorted(rows, key=weigh)


def serve():
    end = time.thread_time() + float(os.environ.get("SECONDS", 0.4))
    while time.thread_time() < end:
        rank(range(20))


if __name__ == "__main__":
    serve()
