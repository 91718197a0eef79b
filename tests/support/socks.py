"""A SOCKS5 proxy on loopback. Whatever host is asked for, it connects to one loopback port."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class SocksProxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, onward_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.onward_port, self.port = onward_port, self.server_address[1]
        self.hosts, self.logins = [], []
        self.hangs_up = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request

        def read(count):
            return client.recv(count, socket.MSG_WAITALL)

        def counted():
            return read(read(1)[0])

        read(1)
        has_login = 2 in counted()
        if proxy.hangs_up:
            return
        client.sendall(b"\5\2" if has_login else b"\5\0")
        if has_login:
            read(1)
            proxy.logins.append((counted().decode(), counted().decode()))
            client.sendall(b"\1\0")
        proxy.hosts.append(counted().decode() if read(4)[3] == 3 else socket.inet_ntoa(read(4)))
        read(2)
        with socket.create_connection(("127.0.0.1", proxy.onward_port)) as onward, suppress(ConnectionError):
            client.sendall(b"\5\0\0\1" + bytes(6))
            while data := (source := select.select([client, onward], [], [])[0][0]).recv(2**16):
                (onward if source is client else client).sendall(data)
