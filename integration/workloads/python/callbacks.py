"""Enters and leaves the eval loop and generators as often as it can, in each way that there is."""

import sys
import time


def numbers():
    for number in range(2000):
        yield number


def relayed():
    yield from numbers()


def weigh(number):
    return number


def from_c():
    return sum(numbers())


def from_python():
    for _ in numbers():
        pass


def through_another():
    return sum(relayed())


def mapped():
    for number in numbers():
        yield number


def in_another():
    for _ in mapped():
        pass


def as_key():
    return max(range(2000), key=weigh)


def serve(seconds):
    while time.process_time() < seconds:
        from_c()
        from_python()
        through_another()
        in_another()
        as_key()


serve(float(sys.argv[1]))
