"""100 forked workers share 4,000 functions, in chains of 200 calls, for so many seconds."""

import os
import random
import sys
import time

WORKERS, FUNCTIONS, DEPTH = 100, 4000, 200
app = {}
for number in range(FUNCTIONS):
    body = "sum(range(20_000))" if (number + 1) % DEPTH == 0 else f"step_{number + 1}()"
    exec(compile("\n" * (number % DEPTH) + f"def step_{number}(): {body}", f"app_{number // DEPTH}", "exec"), app)

gate, opener = os.pipe()
for _ in range(WORKERS):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        end = time.monotonic() + float(sys.argv[1])
        while time.monotonic() < end:
            app[f"step_{random.randrange(0, FUNCTIONS, DEPTH)}"]()
        os._exit(0)
os.close(opener)
for _ in range(WORKERS):
    os.wait()
