"""File data on the DataNodes: reads use the data transfer protocol, and writes use WebHDFS.

snakebite cannot write. Its own read loop starts too early when given an offset, treats a DataNode's error as an empty
block, and computes checksums a byte at a time in Python, so only its protobuf messages are used.
"""

import json
import socket
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode, urlsplit

import google_crc32c
from google.protobuf.message import DecodeError
from snakebite.protobuf import datatransfer_pb2 as transfer

from grms_luigi.storage.base import ChunkStream, open_chunk_writer
from grms_luigi.storage.hdfs.cluster_config import NameNodeAddress, get_hadoop_user, split_url
from grms_luigi.storage.hdfs.command import HADOOPCLI_HINT, translate_hadoop_error

READ_TIMEOUT_SECONDS = 60
WRITE_TIMEOUT_SECONDS = 600
MAX_DATANODE_ATTEMPTS = 20
_READ_BLOCK_OPERATION = struct.pack(">hb", 28, 81)  # the protocol version and the opcode
_PACKET_LENGTHS = struct.Struct(">IH")  # of the payload, which counts its own 4-byte length, and of the header
_CHECKSUM_FUNCTIONS: dict[int, Callable[[bytes], int]] = {1: zlib.crc32, 2: google_crc32c.value}


def _read_exactly(stream: BinaryIO, byte_count: int) -> bytes:
    data = stream.read(byte_count)
    if len(data) != byte_count:
        raise OSError("the connection was closed")
    return data


def _read_varint(stream: BinaryIO) -> int:
    byte = _read_exactly(stream, 1)[0]
    return byte if byte < 128 else byte - 128 + 128 * _read_varint(stream)


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 + number % 128]) + _encode_varint(number // 128)


def _verify_checksums(data: bytes, expected_checksums: bytes, checksum_info: Any) -> None:
    if compute_checksum := _CHECKSUM_FUNCTIONS.get(checksum_info.type):
        step = checksum_info.bytesPerChecksum
        checksums = [compute_checksum(data[start : start + step]) for start in range(0, len(data), step)]
        if struct.pack(f">{len(checksums)}I", *checksums) != expected_checksums:
            raise OSError("the replica fails the checksum")


def _read_replica(address: tuple[str, int], block: Any, offset: int) -> ChunkStream:
    block_size = block.b.numBytes
    header = {"baseHeader": {"block": block.b, "token": block.blockToken}, "clientName": "grms"}
    request = transfer.OpReadBlockProto(header=header, offset=offset, len=block_size - offset).SerializeToString()
    with socket.create_connection(address, READ_TIMEOUT_SECONDS) as connection, connection.makefile("rb") as stream:
        connection.sendall(_READ_BLOCK_OPERATION + _encode_varint(len(request)) + request)
        response = transfer.BlockOpResponseProto.FromString(_read_exactly(stream, _read_varint(stream)))
        if response.status != transfer.SUCCESS:
            raise OSError(response.message or transfer.Status.Name(response.status))
        while offset < block_size:
            payload_length, header_length = _PACKET_LENGTHS.unpack(_read_exactly(stream, _PACKET_LENGTHS.size))
            packet = transfer.PacketHeaderProto.FromString(_read_exactly(stream, header_length))
            checksums = _read_exactly(stream, payload_length - 4 - packet.dataLen)
            data = _read_exactly(stream, packet.dataLen)
            if not packet.offsetInBlock <= offset < packet.offsetInBlock + len(data):
                raise OSError("the replica is truncated")
            _verify_checksums(data, checksums, response.readOpChecksumInfo.checksum)
            chunk = memoryview(data)[offset - packet.offsetInBlock : block_size - packet.offsetInBlock]
            offset += len(chunk)
            yield chunk


def read_blocks(path: str, blocks: Sequence[Any], offset: int, *, use_hostnames: bool) -> ChunkStream:
    """Yield the file from byte `offset`, failing over between the replicas of each block."""
    for block in blocks:
        replicas = [(node.id.hostName if use_hostnames else node.id.ipAddr, node.id.xferPort) for node in block.locs]
        failures: list[str] = []
        while offset < block.offset + block.b.numBytes:
            if not replicas:
                causes = "; ".join(failures)
                raise OSError(f"No DataNode can serve byte {offset} of {path} ({causes}). {HADOOPCLI_HINT}")
            attempt_offset = offset
            try:
                for chunk in _read_replica(replicas[0], block, offset - block.offset):
                    offset += len(chunk)
                    yield chunk
            except (OSError, DecodeError) as error:
                # A DataNode also disconnects a reader that pauses for minutes, so one that made progress is retried.
                if offset == attempt_offset:
                    host, port = replicas.pop(0)
                    failures.append(f"{host}:{port}: {error}")


def _send_put_request(server: str, target: str, header: tuple[str, str]) -> HTTPConnection:
    connection = HTTPConnection(server, timeout=WRITE_TIMEOUT_SECONDS)
    try:
        connection.putrequest("PUT", target)
        connection.putheader(*header)
        connection.endheaders()
    except OSError as error:
        raise OSError(f"WebHDFS at {server} does not answer ({error}). {HADOOPCLI_HINT}") from error
    return connection


def _read_response(connection: HTTPConnection, expected_status: HTTPStatus, path: str) -> HTTPResponse:
    try:
        response = connection.getresponse()
        body = response.read()
    except HTTPException as error:
        raise OSError(f"WebHDFS closed the connection while writing {path} ({error!r}).") from error
    if response.status == expected_status:
        return response
    with suppress(ValueError, KeyError):
        remote_error = json.loads(body)["RemoteException"]
        raise translate_hadoop_error(f"{remote_error['exception']}: {remote_error['message']}", path)
    raise OSError(f"WebHDFS returned {response.status} {response.reason} for {path}. {HADOOPCLI_HINT}")


def _start_upload(namenode: NameNodeAddress, path: str, mode: int) -> HTTPConnection:
    """Return an open request to a live DataNode. The NameNode keeps redirecting to a dead one for minutes."""
    server = f"{namenode.host}:{namenode.web_port}"
    resource = f"/webhdfs/v1{quote(split_url(path)[1])}"
    parameters = {"op": "CREATE", "user.name": get_hadoop_user(), "overwrite": "true", "permission": f"{mode:o}"}
    errors_by_host: dict[str, OSError] = {}
    for _ in range(MAX_DATANODE_ATTEMPTS):
        query = urlencode(parameters | {"excludedatanodes": ",".join(errors_by_host)})
        try:
            with closing(_send_put_request(server, f"{resource}?{query}", ("Content-Length", "0"))) as connection:
                redirect = _read_response(connection, HTTPStatus.TEMPORARY_REDIRECT, path)
        except OSError:
            if errors_by_host:  # every DataNode has been excluded
                break
            raise
        datanode = urlsplit(redirect.headers["Location"])
        try:
            # Only the query is taken from the redirect, since Hadoop does not escape every path in it.
            return _send_put_request(datanode.netloc, f"{resource}?{datanode.query}", ("Transfer-Encoding", "chunked"))
        except OSError as error:
            errors_by_host[str(datanode.hostname)] = error
    raise errors_by_host.popitem()[1]


@contextmanager
def open_webhdfs_writer(namenode: NameNodeAddress, path: str, mode: int) -> Iterator[BinaryIO]:
    with closing(_start_upload(namenode, path, mode)) as connection:

        def send_chunk(chunk: bytes | memoryview) -> None:
            try:
                connection.send(b"%x\r\n%b\r\n" % (len(chunk), bytes(chunk)))
            except ConnectionError:
                _read_response(connection, HTTPStatus.CREATED, path)  # raises the DataNode's error, if it sent one
                raise

        try:
            with open_chunk_writer(send_chunk) as file:
                yield file
        except BaseException:
            # Wait for the DataNode to finish, or it might create the file after the caller has removed it.
            with suppress(OSError):
                if connection.sock:
                    connection.sock.shutdown(socket.SHUT_WR)
                    connection.sock.makefile("rb").read()
            raise
        send_chunk(b"")
        _read_response(connection, HTTPStatus.CREATED, path)
