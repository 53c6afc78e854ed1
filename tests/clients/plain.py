"""Plain HTTP, for setting a server up and looking at it."""

import json
import time
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

# Turns a hang into a failure. No test comes near it, even on a slow machine.
DEADLINE_SECONDS = 600
KEYS = ("--admin-key=admin", "--api-key=user", "--plugin-key=red=red")
# Markup, and what ends a label in Prometheus's format.
HOSTILE = '<img src=x onerror=alert(1)>"},\\n 1'


def call(url, method, path, body=None, key="admin"):
    """Gives the status and the text. A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        with urlopen(Request(url + quote(path, safe="/?=&"), data, headers, method=method)) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def ok(url, method, path, body=None):
    status, text = call(url, method, path, body)
    assert status == 200, text
    return json.loads(text)


def prompt(inputs="1, 2, 3,", tokens=4, **fields):
    return {"inputs": inputs, "parameters": {"max_new_tokens": tokens}, **fields}


def wait_for(holds):
    """Polls until `holds` returns something true, and returns that."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
