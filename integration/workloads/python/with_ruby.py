"""Runs Python, and then Ruby from the library in its argument."""

import ctypes
import sys

from oracle import probe

probe(300)
ruby = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ruby.ruby_init()
ruby.rb_eval_string(b"def count; turn = 0; turn += 1 while turn < 30_000_000; end; count")
