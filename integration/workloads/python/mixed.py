"""Python calls C, which calls Python, which is in the kernel most of the time."""

import os
import sys

sys.path.append(os.getcwd())

import relay
from oracle import probe


def callback():
    os.urandom(1 << 18)


probe(1000, lambda: relay.call(callback))
