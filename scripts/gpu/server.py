"""A Bulkhead server of the check's own, and a client for it."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

TIMEOUT_S = 600


class Failure(Exception):
    """A check did not hold."""


class Server:
    def __init__(self, port: int):
        self.port = port

    def send(self, method: str, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        connection.request(
            method, path, None if body is None else json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection

    def call(self, method: str, path: str, body: object = None) -> Any:
        with closing(self.send(method, path, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise Failure(f"{method} {path} answered {response.status}: {text}")
        return json.loads(text or "null")

    def generate(self, model: str, prompt: str, tokens: int, **parameters: object) -> Any:
        body = {"model": model, "inputs": prompt, "parameters": {"max_new_tokens": tokens, **parameters}}
        return self.call("POST", "/generate", body)

    def tokens(self, model: str) -> list[int]:
        """The greedy reply to one short prompt."""
        return [token["id"] for token in self.generate(model, "abc", 4, details=True)["details"]["tokens"]]

    def status(self) -> Any:
        return self.call("GET", "/status")

    def model(self, name: str) -> Any:
        return next(model for model in self.status()["models"] if model["name"] == name)

    def unload(self) -> None:
        for model in self.status()["models"]:
            self.call("POST", "/models/unload", {"model": model["name"]})


@contextmanager
def serve(binary: Path, folder: Path, *flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        server = Server(unused.getsockname()[1])
    data, log = folder / f"data-{server.port}", folder / f"server-{server.port}.log"
    command = [str(binary), "serve", f"--port={server.port}", f"--data-dir={data}", f"--cache-dir={folder / 'cache'}"]
    with open(log, "w") as output, subprocess.Popen([*command, *flags], stderr=output, cwd=folder) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not is_up(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure("the server did not start")
                time.sleep(0.1)
            yield server
        except (Failure, OSError, http.client.HTTPException) as error:
            raise Failure(f"{error}\nThe server's log ends:\n{log.read_text()[-2000:]}") from error
        finally:
            process.kill()


def is_up(server: Server) -> bool:
    try:
        server.call("GET", "/health")
    except (OSError, Failure):
        return False
    return True
