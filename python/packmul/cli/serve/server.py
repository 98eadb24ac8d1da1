"""Starts and stops the two threads of `packmul serve`: one for the model, and one for HTTP."""

import argparse
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from threading import Thread

import uvicorn

from packmul._base.text import one_line
from packmul.cli.run.loading import computing, open_model
from packmul.cli.serve.api import Api
from packmul.cli.serve.completions import CompletionApi
from packmul.cli.serve.embedder import Embedder, is_embedder, load_embedder
from packmul.cli.serve.embeddings import EmbeddingApi
from packmul.cli.serve.scheduler import Scheduler

_SECONDS_TO_CLOSE = 2


def run_server(arguments: argparse.Namespace, listener: socket.socket) -> None:
    # Clients need not learn this machine's folders.
    path = Path(arguments.model).expanduser().absolute()
    name = one_line(path.name if path.exists() else arguments.model)
    with _open_api(arguments, name) as api, serving(api, listener):
        announce(name, *listener.getsockname()[:2], has_key=arguments.api_key is not None)
        # The model stays in this thread, which Ctrl-C reaches and whose OpenMP team exists.
        api.queue.run()


@contextmanager
def _open_api(arguments: argparse.Namespace, name: str) -> Iterator[Api]:
    if is_embedder(arguments):
        with computing(arguments) as device:
            embedder = Embedder(load_embedder(arguments, device), arguments.parallel)
            yield EmbeddingApi(embedder, name, arguments.context, arguments.api_key)
        return
    with open_model(arguments, decoder_only=True) as source:
        context = source.context(arguments.context)
        scheduler = Scheduler(source.load(), arguments.parallel)
        yield CompletionApi(scheduler, source.tokenizer, name, context, arguments.api_key)


def announce(name: str, host: str, port: int, *, has_key: bool) -> None:
    if not has_key and not ip_address(host).is_loopback:
        print("packmul: warning: other machines can connect, and need no key", file=sys.stderr)
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {name} at http://{address}:{port}/v1", flush=True)


@contextmanager
def serving(api: Api, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        api.application(), log_config=None, timeout_graceful_shutdown=_SECONDS_TO_CLOSE
    )
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
