"""A service for the guide "Find a memory leak": it never forgets a session."""

import json
import secrets
from http.server import BaseHTTPRequestHandler, HTTPServer

sessions: dict[str, bytes] = {}


def open_session() -> str:
    token = secrets.token_hex()
    sessions[token] = secrets.token_bytes(20_000)
    return token


def render(token: str) -> bytes:
    return json.dumps({"token": token, "page": "x" * 100_000}).encode()


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = render(open_session())
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", 8080), Shop).serve_forever()
