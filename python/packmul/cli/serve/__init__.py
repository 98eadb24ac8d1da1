"""The options of `packmul serve`."""

import argparse
import os
import socket
from typing import Any

from packmul import Error
from packmul._base.imports import import_optional
from packmul.cli import options, run


def add_parser(subparsers: Any) -> None:
    parser = options.add_command(
        subparsers,
        "serve",
        _handle,
        "serve a model through an OpenAI-compatible API",
        "Serves a language model at /v1/chat/completions and /v1/completions, or a "
        "sentence-transformers model at /v1/embeddings, whose default format is q8_0. Requests "
        "that run at the same time share each step of the model. Ctrl-C stops it.",
        "model.gguf",
        "some-org/model-GGUF:Q4_K_M --port 8080 --context 8192",
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    run.add_model_options(parser)
    run.add_context_option(parser)
    parser.add_argument(
        "--host",
        type=options.expecting("an address", str),
        default="127.0.0.1",
        help="where to listen (default: %(default)s, which only this machine reaches)",
    )
    parser.add_argument(
        "--port",
        type=options.expecting("a port from 0 to 65535", int, lambda it: 0 <= it < 2**16),
        default=8000,
        metavar="N",
        help="0 takes any free one (default: %(default)s)",
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("PACKMUL_API_KEY"),
        metavar="KEY",
        help="refuse requests without it (default: PACKMUL_API_KEY, if that is set)",
    )
    parser.add_argument(
        "--parallel",
        type=options.count,
        default=16,
        metavar="N",
        help="how many requests run at once, while others wait (default: %(default)s)",
    )


def _handle(arguments: argparse.Namespace) -> None:
    run.check_model_options(arguments)
    # An unset variable in a script must not leave the server open.
    if (key := arguments.api_key) is not None and not (key.isascii() and key.split() == [key]):
        raise Error("the API key must be ASCII without spaces, and not empty")
    for package in ("pydantic", "starlette", "uvicorn"):
        import_optional(package, "packmul serve")
    # A port that is taken should not wait for the model to load.
    with _listen(arguments.host, arguments.port) as listener:
        from packmul.cli.serve.server import run_server

        run_server(arguments, listener)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Error(f"cannot listen on {host!r}, port {port}: {error.strerror}") from error
    # Connections inherit this. Without it, a token may wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
