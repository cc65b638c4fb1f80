"""A service for the guide "Find why a request is slow". It holds a lock while it waits for its database."""

import socket
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

stock_lock = threading.Lock()
stock = {"lamp": 1_000_000}


def query(text: bytes) -> bytes:
    with socket.create_connection(("127.0.0.1", 5432)) as connection:
        connection.sendall(text)
        return connection.recv(100)


def reserve(item: str) -> bytes:
    with stock_lock:
        stock[item] -= 1
        return query(b"select price")


class Checkout(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        price = reserve("lamp")
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(price)


class Database(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        self.request.recv(100)
        time.sleep(0.05)
        self.request.sendall(b"19.99")


if __name__ == "__main__":
    if sys.argv[1:] == ["database"]:
        socketserver.ThreadingTCPServer(("127.0.0.1", 5432), Database).serve_forever()
    ThreadingHTTPServer(("127.0.0.1", 8080), Checkout).serve_forever()
