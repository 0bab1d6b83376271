"""A small HTTP server on loopback that answers with JSON."""

import json
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class JsonService:
    """A subclass gives `answer(path, headers, body)`, which returns a status and a value. Use `with`."""

    def __init__(self, certificates=None, *, asks_for_certificate=False):
        self.paths = []
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                service.paths.append(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                status, value = service.answer(self.path, self.headers, body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(64)
        if certificates:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates.ca)
            tls.load_cert_chain(certificates.server_cert, certificates.server_key)
            tls.verify_mode = ssl.CERT_REQUIRED if asks_for_certificate else ssl.CERT_NONE
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if certificates else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
