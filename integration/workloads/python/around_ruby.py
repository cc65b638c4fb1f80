"""Runs Ruby, from the library in its argument, under a stack of Python's for ever."""

import ctypes
import os
import sys

from oracle import report

SCRIPT = """
load "%s/oracle.rb"
def serve
  [1].each { probe(10**9) { sleep } }
end
serve
"""


def spin(_, ruby):
    ruby.rb_eval_string((SCRIPT % os.path.dirname(__file__)).encode())


def embed(path):
    ruby = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    ruby.ruby_init()
    spin(report(), ruby)


print("stacks\t2", flush=True)
embed(sys.argv[1])
