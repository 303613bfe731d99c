"""Simulate an unreliable network between a client and a real server, both on 127.0.0.1."""

import math
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def _forward_bytes(source, sink, chunk_bytes, max_bytes):
    received_bytes = 0
    with suppress(OSError):
        while chunk := source.recv(chunk_bytes):
            received_bytes += len(chunk)
            if received_bytes >= max_bytes:
                break
            sink.sendall(chunk)
            time.sleep(0.001)
    for endpoint in (source, sink):
        with suppress(OSError):
            endpoint.shutdown(socket.SHUT_RDWR)


@contextmanager
def run_relay(port, reply_bytes=1 << 16, max_sent_bytes=math.inf):
    """Yield the relay's port. It splits replies at `reply_bytes`, and disconnects a client at `max_sent_bytes`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with socket.create_connection(("127.0.0.1", port)) as server:
                upstream_arguments = (self.request, server, 1 << 20, max_sent_bytes)
                threading.Thread(target=_forward_bytes, args=upstream_arguments, daemon=True).start()
                _forward_bytes(server, self.request, reply_bytes, math.inf)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
