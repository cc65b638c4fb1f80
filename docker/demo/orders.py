"""Lists orders. The hot spot: `drop_duplicates` searches a list where a set would do."""

import json
import random
from http.server import BaseHTTPRequestHandler, HTTPServer


def load_orders() -> list[int]:
    return [random.randrange(100_000) for _ in range(2500)]


def drop_duplicates(orders: list[int]) -> list[int]:
    seen: list[int] = []
    for order in orders:
        if order not in seen:
            seen.append(order)
    return seen


class Orders(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = json.dumps(sorted(drop_duplicates(load_orders()))).encode()
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("", 8080), Orders).serve_forever()
