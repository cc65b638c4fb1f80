"""Workers that do the same after their fork, and so create their different code at the same addresses.

Worker N calls `workN`, and that `shared`, which spends its time on line N + 2 and has a long end in common.
"""

import os

from oracle import probe

ENDING = " x = 1\n" * 100
sources = [
    "def shared():" + "\n" * (number + 1) + " probe()" + "\n" * (9 - number) + f" x = 0\n{ENDING}def work{number}(): shared()"
    for number in range(6)
]
for number in range(6):
    if os.fork() == 0:
        with open("/proc/self/comm", "w") as name:
            name.write(f"job{number}")
        exec(sources[number])
        print("address", id(shared.__code__), flush=True)
        globals()[f"work{number}"]()
        os._exit(0)
for _ in range(6):
    os.wait()
