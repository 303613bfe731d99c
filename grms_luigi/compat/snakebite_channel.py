"""A snakebite RPC channel that reads responses of any length. setup.cfg pins snakebite to one minor version.

snakebite fails on a response that takes over 100 socket reads, as the block list of a large file does.
"""

from types import SimpleNamespace
from typing import Any

from snakebite.channel import RpcBufferedReader, SocketRpcChannel


class FullReadChannel(SocketRpcChannel):
    def recv_rpc_message(self) -> Any:
        return RpcBufferedReader(SimpleNamespace(recv=self._receive_exactly))

    def _receive_exactly(self, byte_count: int) -> bytes:
        with memoryview(bytearray(byte_count)) as buffer:
            offset = 0
            while offset < byte_count:
                received_count = self.sock.recv_into(buffer[offset:])
                if received_count == 0:
                    raise ConnectionResetError("the connection was closed")
                offset += received_count
            return bytes(buffer)
