"""Runs `packmul serve` in this process, on a free port of loopback, for OpenAI's client."""

import io
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from types import SimpleNamespace

import openai
import pytest

from packmul.cli.main import main
from packmul.cli.serve.jobs import JobQueue
from packmul.cli.serve.server import serving

KEY = "open-sesame"
PATIENCE = 30


def client_of(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct
    )


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def running(api):
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(api, listener):
        (thread := Thread(target=api.queue.run)).start()
        try:
            with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client:
                yield SimpleNamespace(client=client, jobs=api.queue._jobs)
        finally:
            api.queue.close()
            thread.join()


@contextmanager
def command(*words):
    """The whole command, which gives its client and its model."""
    queues, run = [], JobQueue.run
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr("sys.stdout", printed := io.StringIO())
        patch.setattr(JobQueue, "run", lambda it: queues.append(it) or run(it))
        status = pool.submit(main, ["serve", *map(str, words), "--port", "0"])
        while not queues:
            assert not status.done(), status.result()
            time.sleep(0.01)
        try:
            with client_of(printed.getvalue().split()[-1]) as client:
                yield client, queues[0].model
        finally:
            queues[0].close()
