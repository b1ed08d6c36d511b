"""Real servers on real sockets: in this process, or as the command that a user runs."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from warmlm.inference.catalog import Catalog
from warmlm.server import in_background, listening
from warmlm.settings import Settings

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "/v1/chat/completions"


def user(content):
    return {"role": "user", "content": content}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


class Client:
    def __init__(self, url):
        self.url, self.address = url, (urlsplit(url).hostname, urlsplit(url).port)

    @cached_property
    def openai(self):
        import openai  # the SDKs take seconds to import and to set up, and most tests don't use them

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="key", max_retries=0)

    def send(self, method, path, body=None, headers=None):
        link = http.client.HTTPConnection(*self.address, timeout=120)
        try:
            link.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers or {})
            response = link.getresponse()
            response.data = response.read()
            return response
        finally:
            link.close()

    def connect(self):
        return socket.create_connection(self.address, 60)

    def post(self, path, status=200, **body):
        response = self.send("POST", path, body)
        assert response.status == status, response.data
        return json.loads(response.data)

    def get(self, path):
        return json.loads(self.send("GET", path).data)

    def chat(self, status=200, **body):
        return self.post(CHAT, status, **{"messages": [user("Hi")], "max_tokens": 400, "temperature": 0, **body})

    def events(self, path, **body):
        response = self.send("POST", path, {**body, "stream": True})
        assert response.status == 200, response.data
        lines = [line[6:] for line in response.data.decode().split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    @contextmanager
    def opened(self, path=CHAT, **body):
        """A stream, to be read at the test's pace."""
        with closing(http.client.HTTPConnection(*self.address, timeout=120)) as link:
            link.request("POST", path, json.dumps({"messages": [user("Hi")], "temperature": 0, **body, "stream": True}))
            response = link.getresponse()
            assert response.status == 200, response.read()
            yield (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def chunks(self, **body):
        *chunks, last = self.events(CHAT, **{"messages": [user("Hi")], "max_tokens": 400, "temperature": 0, **body})
        assert last == "[DONE]"
        return chunks


def joined(chunks, field="content"):
    return "".join(choice["delta"].get(field) or "" for chunk in chunks for choice in chunk["choices"])


@contextmanager
def in_process(model, start=True, **options):
    settings = Settings(model=str(model), **{"port": 0, "cache_disk": 0, **options})
    catalog = Catalog(settings)
    try:
        with in_background(listening(settings, catalog)) as url:
            client = Client(url)
            client.catalog = catalog
            if start:
                catalog.start()
                catalog.ready.result()
                client.served = catalog.default and catalog.default.model
            yield client
    finally:
        catalog.stop()


def warmlm(*arguments, **environment):
    command = [sys.executable, "-m", "warmlm", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | environment)


@contextmanager
def started(*arguments, until, prefix=(), **environment):
    """A warmlm command, once it has printed `until`. Its `log()` gives all that it has printed."""
    with tempfile.NamedTemporaryFile() as output:
        command = [*prefix, sys.executable, "-m", "warmlm", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        process.log = Path(output.name).read_text
        try:
            wait_until(lambda: until in process.log() or process.poll() is not None, 600)
            assert process.poll() is None, process.log()
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


@contextmanager
def as_process(*arguments, **options):
    with started("serve", "--port", "0", *arguments, until="try: curl", **options) as process:
        client = Client(re.search(r"warmlm listening on (\S+)", process.log())[1])
        client.process, client.log = process, process.log
        yield client


@contextmanager
def worker(*arguments, port=0, **options):
    with started("worker", "--port", port, "--threads", 1, *arguments, until="listening on", **options) as process:
        process.address = re.search(r"listening on (\S+)", process.log())[1]
        yield process
