"""Code that is freed at once, so that the next takes its addresses. Name, file and line go together."""

import time

end = time.thread_time() + 2
addresses, number = set(), 0
while time.thread_time() < end:
    number += 1
    scope = {}
    source = "\n" * (number % 3) + f"def job_{number:06}():\n  for _ in range(30000): pass"
    exec(compile(source.replace(":\n", ":\n" + "\n" * (number % 7)), f"<job_{number:06}>", "exec"), scope)
    addresses.add(id(scope[f"job_{number:06}"].__code__))
    scope[f"job_{number:06}"]()
    scope.clear()
print(f"jobs={number} addresses={len(addresses)}")
