"""Burns CPU under a stack that it prints first, as Python itself sees it."""

import sys
import time
import traceback


def qualified_name(frame):
    code = frame.f_code
    if hasattr(code, "co_qualname"):
        return code.co_qualname
    first = code.co_varnames[0] if code.co_argcount else None
    if first in ("self", "cls"):
        owner = frame.f_locals[first]
        return f"{(owner if first == 'cls' else type(owner)).__name__}.{code.co_name}"
    return code.co_name


def report():
    caller = sys._getframe(1)
    frames = reversed([frame for frame, _ in traceback.walk_stack(caller)])
    entries = zip(frames, traceback.extract_stack(caller))
    fields = (f"{qualified_name(frame)}\t{entry.filename}\t{entry.lineno}" for frame, entry in entries)
    sys.stdout.buffer.write(("stack\t" + "\t".join(fields) + "\n").encode())
    sys.stdout.buffer.flush()


def count():
    for _ in range(20000):
        pass


def spin(_, milliseconds, work):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        work()


def probe(milliseconds=120, work=count):
    spin(report(), milliseconds, work)
    return 0
