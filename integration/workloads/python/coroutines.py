"""Burns CPU under tasks, coroutines and an asynchronous generator."""

import asyncio
import time


def price():
    total = 0
    for item in range(20000):
        total += item * item


async def pages():
    for page in range(3):
        price()
        yield page


async def serve():
    end = time.process_time() + 0.4
    while time.process_time() < end:
        async for _ in pages():
            await asyncio.sleep(0)


async def main():
    await asyncio.gather(serve(), serve())


asyncio.run(main())
