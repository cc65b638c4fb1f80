"""A handler that awaits 300 ms in one call and 100 ms in another. It prints how long each took in all.

tasks.py WAY ROUNDS [OTHER_TASKS] [uvloop]
"""

import asyncio
import sys
import time

took = {"fetch_row": 0.0, "call_bank": 0.0}


async def fetch_row():
    start = time.monotonic()
    await asyncio.sleep(0.3)
    took["fetch_row"] += time.monotonic() - start


async def rows():
    yield await fetch_row()


async def load_cart():
    async for _ in rows():
        pass


async def call_bank():
    start = time.monotonic()
    await asyncio.sleep(0.1)
    took["call_bank"] += time.monotonic() - start


async def wait_for_both():
    await asyncio.wait([asyncio.create_task(load_cart()), asyncio.create_task(call_bank())])


async def handle_order(way):
    if way == "gather":
        await asyncio.gather(load_cart(), call_bank())
    elif way == "nested":
        async with asyncio.TaskGroup():
            await wait_for_both()
    elif way == "group":
        async with asyncio.TaskGroup() as group:
            group.create_task(load_cart())
            await call_bank()
    else:
        await load_cart()
        await call_bank()


async def linger(event):
    await event.wait()


async def main(way, rounds, others=0, *_):
    event = asyncio.Event()
    tasks = [asyncio.create_task(linger(event)) for _ in range(int(others))]
    await asyncio.sleep(0.1)
    print("ready", flush=True)
    for _ in range(int(rounds)):
        await handle_order(way)
    print("took", took["fetch_row"], took["call_bank"], len(tasks))


if "uvloop" in sys.argv:
    import uvloop

    uvloop.run(main(*sys.argv[1:]))
else:
    asyncio.run(main(*sys.argv[1:]))
