"""An HTTP server that receives apprise's json:// notifications."""

import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Not one literal: the code snapshot of a job in this repository includes this file.
SECRET = "s3cr3t" + "T0pic"


class Inbox:
    def __init__(self, port=0, status=200, hangs=False):
        self.messages, self._released = [], threading.Event()
        self.on_message = self.messages.append
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                inbox.on_message(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                if hangs:
                    inbox._released.wait()
                    return
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"json://127.0.0.1:{self._server.server_port}/{SECRET}?rto=3600"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()
        self._server.shutdown()
        self._server.server_close()


def files_with_secret(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


if __name__ == "__main__":  # beside a job on a cluster's node: PORT FILE
    with Inbox(port=int(sys.argv[1])) as inbox, open(sys.argv[2], "a") as file:
        inbox.on_message = lambda message: print(message["title"], file=file, flush=True)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pause()
