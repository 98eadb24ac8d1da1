"""A stand-in for the Hub that the real client talks to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COMMIT = "1" * 40


@contextmanager
def serving(files, scratch, failing=()):
    """Serves the branch "v1" of org/model. Gives the variables that lead a new process there.

    An address that ends in one of `failing`, which may change meanwhile, has an outage.
    """
    tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
    pages = {}
    for revision in ("v1", _COMMIT):
        pages |= {f"/org/model/resolve/{revision}/{name}": body for name, body in files.items()}
        pages[f"/api/models/org/model/tree/{revision}"] = json.dumps(tree).encode()
    pages["/api/models/org/model/revision/v1"] = json.dumps(
        {"id": "org/model", "sha": _COMMIT}
    ).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            address = self.path.partition("?")[0]
            if address.endswith(tuple(failing)):
                self.send_error(503)
                return b""
            body = pages.get(address, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", _COMMIT)
            # Under mirror/ it answers as some mirrors do.
            if not body and "/mirror/" not in address:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    home = str(scratch / "home")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": home,
                "HF_HUB_CACHE": home,
                "HF_HUB_OFFLINE": "0",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
