from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

app = FastAPI()
engine = create_async_engine("sqlite+aiosqlite:///orders.db")


@app.get("/orders")
async def orders():
    async with engine.connect() as connection:
        rows = await connection.execute(text("SELECT key, value FROM json_each('[3, 1, 4, 1, 5, 9, 2, 6]')"))
        return [{"id": key, "price": price} for key, price in rows]
