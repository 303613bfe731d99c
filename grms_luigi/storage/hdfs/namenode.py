"""HDFS without a JVM: snakebite calls the NameNode, and `datanode` transfers the data.

snakebite's `Client` treats every path as a glob and is not thread-safe, so this module uses the RPC layer below it.
"""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from snakebite.errors import RequestError, SnakebiteException
from snakebite.protobuf import ClientNamenodeProtocol_pb2 as protocol
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from grms_luigi.compat.snakebite_channel import FullReadChannel
from grms_luigi.storage.base import FileEntry, open_chunk_reader
from grms_luigi.storage.hdfs import cluster_config
from grms_luigi.storage.hdfs.command import CommandStorage, build_entry, build_open_file_error, translate_hadoop_error
from grms_luigi.storage.hdfs.datanode import open_webhdfs_writer, read_blocks

RPC_VERSION = 9
RPC_TIMEOUT_MS = 60_000
FAILOVER_TIMEOUT_SECONDS = 60
_TRANSIENT_EXCEPTION_PREFIXES = ("Standby", "Retriable", "SafeMode")
_DIRECTORY_FILE_TYPE = 1
_MAX_FILE_LENGTH = 1 << 62
_ENCRYPTION_AND_STRIPING_FIELDS = {6, 7}  # fields of `LocatedBlocksProto` that are newer than snakebite


class NameNodeNotReadyError(OSError):
    """A NameNode responds, but it is a standby or is still starting."""


class RpcResult(NamedTuple):
    response: Any
    active_namenode: cluster_config.NameNodeAddress


@retry(
    retry=retry_if_exception_type(NameNodeNotReadyError),
    stop=stop_after_delay(FAILOVER_TIMEOUT_SECONDS),
    wait=wait_exponential(0.5, max=5),
    reraise=True,
)
def call_namenode(url: str, method: str, **request_fields: object) -> RpcResult:
    """Call `method` for the path in `url` on each NameNode, until the active one responds."""
    authority, path = cluster_config.split_url(url)
    request_class = getattr(protocol, f"{method[0].upper()}{method[1:]}RequestProto")
    request = request_class(src=path, **request_fields)
    user = cluster_config.get_hadoop_user()
    failure: OSError | None = None
    for address in cluster_config.resolve_namenodes(authority):
        channel = FullReadChannel(address.host, address.port, RPC_VERSION, user, sock_request_timeout=RPC_TIMEOUT_MS)
        try:
            stub = protocol.ClientNamenodeProtocol_Stub(channel)
            return RpcResult(getattr(stub, method)(None, request), address)
        except RequestError as error:
            exception_name = str(error).partition("\n")[0].rpartition(".")[2]
            if not exception_name.startswith(_TRANSIENT_EXCEPTION_PREFIXES):
                raise translate_hadoop_error(str(error), url) from None
            failure = NameNodeNotReadyError(f"No NameNode of hdfs://{authority} is ready ({exception_name}).")
        except (OSError, SnakebiteException) as error:
            failure = failure or OSError(f"The NameNode at {address.host}:{address.port} does not answer ({error}).")
        finally:
            channel.close_socket()
    assert failure is not None
    raise failure


def _convert_status(path: str, status: Any) -> FileEntry:
    is_directory = status.fileType == _DIRECTORY_FILE_TYPE
    return build_entry(path, status.length, status.modification_time, is_directory=is_directory)


def _list_statuses(directory: str) -> Iterator[Any]:
    last_name = b""
    while response := call_namenode(directory, "getListing", startAfter=last_name, needLocation=False).response:
        yield from response.dirList.partialListing
        if not response.dirList.remainingEntries:
            return
        last_name = response.dirList.partialListing[-1].path


def _locate_blocks(path: str, length: int) -> Any:
    locations = call_namenode(path, "getBlockLocations", offset=0, length=length).response.locations
    if locations.underConstruction:
        raise build_open_file_error(path)
    return locations


class SnakebiteStorage(CommandStorage):
    def stat(self, path: str) -> FileEntry | None:
        with suppress(NotADirectoryError):
            if response := call_namenode(path, "getFileInfo").response:
                return _convert_status(path, response.fs)
        return None

    def list_entries(self, directory: str) -> list[FileEntry]:
        try:
            statuses = [status for status in _list_statuses(directory) if status.path]  # a file lists itself, unnamed
        except NotADirectoryError:
            return []
        return [_convert_status(f"{directory.removesuffix('/')}/{status.path.decode()}", status) for status in statuses]

    def _create_directory(self, path: str, *, parents: bool) -> None:
        call_namenode(path, "mkdirs", masked={"perm": 0o777 & ~cluster_config.read_umask()}, createParent=parents)

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        call_namenode(path, "delete", recursive=recursive)

    def move(self, path: str, dest: str) -> None:
        source_authority, _ = cluster_config.split_url(path)
        destination_authority, destination_path = cluster_config.split_url(dest)
        if source_authority != destination_authority:
            raise OSError(errno.EXDEV, f"Cannot rename to {dest}, which is on another cluster", path)
        if self.isdir(dest):
            raise FileExistsError(errno.EEXIST, "File exists", dest)
        call_namenode(path, "rename2", dst=destination_path, overwriteDest=not self.require_entry(path).is_directory)

    def _set_mode(self, path: str, mode: int) -> None:
        call_namenode(path, "setPermission", permission={"perm": mode})

    def check_closed(self, path: str) -> None:
        _locate_blocks(path, length=1)

    def open_reader(self, path: str, offset: int = 0) -> BinaryIO:
        locations = _locate_blocks(path, _MAX_FILE_LENGTH)
        if any(field.field_number in _ENCRYPTION_AND_STRIPING_FIELDS for field in locations.UnknownFields()):
            return super().open_reader(path, offset)
        use_hostnames = cluster_config.read_site_properties().get("dfs.client.use.datanode.hostname") == "true"
        read_chunks = partial(read_blocks, path, locations.blocks, use_hostnames=use_hostnames)
        return open_chunk_reader(read_chunks, locations.fileLength, offset)

    def open_writer(self, path: str) -> AbstractContextManager[BinaryIO]:  # type: ignore[override]
        namenode = call_namenode(path, "getFileInfo").active_namenode
        if not namenode.web_port:
            return super().open_writer(path)
        self.mkdir(path.rpartition("/")[0])
        return open_webhdfs_writer(namenode, path, 0o666 & ~cluster_config.read_umask())
