"""An idle master that, at the test's word, forks workers that live a moment."""

import multiprocessing
import sys

from oracle import probe


def job():
    probe(30)


print("ready", flush=True)
sys.stdin.readline()
for _ in range(40):
    worker = multiprocessing.get_context("fork").Process(target=job)
    worker.start()
    worker.join()
