"""The load: one request to each service in turn, with a pause that keeps it to about half a core."""

import sys
import time
from http.client import HTTPConnection, HTTPException


def visit(service: str) -> None:
    connection = HTTPConnection(service, 8080, timeout=10)
    try:
        connection.request("GET", "/")
        connection.getresponse().read()
    except (OSError, HTTPException) as error:
        print(f"{service}: {error}", file=sys.stderr)
    finally:
        connection.close()


while True:
    for name in sys.argv[1:]:
        visit(name)
    time.sleep(0.1)
