"""With this folder on PYTHONPATH, Python waits for the test before it runs its program."""

import sys

print("ready", flush=True)
# An interpreter under another name is found only by a sample in it.
while sys.stdin.readline() == "burn\n":
    sum(range(200_000))
