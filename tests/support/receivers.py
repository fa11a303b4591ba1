"""An HTTP and an SMTP server that keep what they are sent, on loopback or a host of the test bed."""

import email
import email.policy
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

SECRET = "s3cretT0ken"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Webhook:
    def __init__(self, host="127.0.0.1"):
        self.messages = []  # those that it has accepted
        self.requests = 0
        self.status = 200
        self.answers = threading.Event()  # clear it for a receiver that hangs
        self.answers.set()
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), hook.status
                hook.requests += 1
                if not hook.answers.is_set():
                    hook.answers.wait()
                    return
                if status == 200:
                    hook.messages.append(message)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((host, 0), Handler)
        self.address = f"{host}:{self._server.server_port}"
        self.url = f"json://{self.address}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    @property
    def titles(self):
        return [message["title"].partition(": ")[2] for message in self.messages]

    def close(self):
        self.answers.set()
        self._server.shutdown()
        self._server.server_close()


class MailServer:
    def __init__(self):
        self.mails = []
        port = free_port()
        self.url = f"mailto://127.0.0.1:{port}?from=uphill@lab.test&to=me@lab.test"
        self._controller = Controller(self, hostname="127.0.0.1", port=port, server_hostname="lab.test")
        self._controller.start()

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def close(self):
        self._controller.stop()
