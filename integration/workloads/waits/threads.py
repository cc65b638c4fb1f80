"""A thread for each kind of wait. With `deadlock`, SIGUSR1 prints Python's own dump."""

import faulthandler
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)


def take(lock):
    with lock:
        pass


def lock_forwards():
    with first:
        both.wait()
        take(second)


def lock_backwards():
    with second:
        both.wait()
        take(first)


def gil_spin():
    while True:
        pass


def network_read():
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname(), timeout=600).recv(1)


def timer_sleep():
    time.sleep(600)


def child_process():
    subprocess.run(["sleep", "600"], capture_output=True)


def idle_queue():
    queue.Queue().get()


faulthandler.register(signal.SIGUSR1, sys.stdout)
pool = ThreadPoolExecutor()
pool.submit(int).result()
others = [] if "deadlock" in sys.argv else [gil_spin, gil_spin, network_read, timer_sleep, child_process, idle_queue]
for target in [lock_forwards, lock_backwards, *others]:
    threading.Thread(target=target).start()
time.sleep(0.3)
print("ready", flush=True)
time.sleep(600)
