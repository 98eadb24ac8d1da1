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
from packmul.cli.run.loading import open_model
from packmul.cli.serve.api import Api
from packmul.cli.serve.scheduler import Scheduler

_SECONDS_TO_CLOSE = 2


def run_server(arguments: argparse.Namespace, listener: socket.socket) -> None:
    with open_model(arguments, decoder_only=True) as source:
        context = source.context(arguments.context)
        scheduler = Scheduler(source.load(), arguments.parallel)
        # Clients need not learn this machine's folders.
        path = Path(arguments.model).expanduser().absolute()
        name = one_line(path.name if path.exists() else arguments.model)
        api = Api(scheduler, source.tokenizer, name, context, arguments.api_key)
        with serving(api, listener):
            announce(name, *listener.getsockname()[:2], has_key=arguments.api_key is not None)
            # The model stays in this thread, which Ctrl-C reaches and whose OpenMP team exists.
            scheduler.run()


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
