"""The addresses and options of HDFS, from Luigi's config and Hadoop's site files."""

import os
import posixpath
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit
from xml.etree import ElementTree

from luigi.configuration import get_config

DEFAULT_RPC_PORT = 8020


class NameNodeAddress(NamedTuple):
    host: str
    port: int
    web_port: int | None  # the WebHDFS port, if Hadoop's config has one


def get_luigi_setting(section: str, key: str) -> str:
    """Return the value, or "". Luigi's `Config` classes hide whether a key is set, and warn about unknown keys."""
    return str(get_config().get(section, key, None) or "").strip()


def get_hadoop_command() -> list[str]:
    return (get_luigi_setting("hadoop", "command") or "hadoop").split()


def get_hadoop_user() -> str:
    import psutil  # unlike getpass, it works for a container's uid that has no name

    return os.environ.get("HADOOP_USER_NAME") or psutil.Process().username()


def read_site_properties() -> dict[str, str]:
    hadoop_home = os.environ.get("HADOOP_HOME")
    default_directory = f"{hadoop_home}/etc/hadoop" if hadoop_home else "/etc/hadoop/conf"
    directory = os.environ.get("HADOOP_CONF_DIR") or default_directory
    properties = {}
    for path in filter(os.path.exists, (f"{directory}/core-site.xml", f"{directory}/hdfs-site.xml")):
        for element in ElementTree.parse(path).iter("property"):
            name = element.findtext("name", element.get("name", ""))
            value = element.findtext("value", element.get("value", ""))
            properties[name.strip()] = value.strip()
    return properties


def read_umask() -> int:
    umask = read_site_properties().get("fs.permissions.umask-mode", "022")
    return int(umask, 8) if umask.isdecimal() else 0o077  # the symbolic form is treated as the strictest


def _get_default_authority(properties: Mapping[str, str]) -> str:
    url = urlsplit(properties.get("fs.defaultFS") or properties.get("fs.default.name", ""))
    return url.netloc if url.scheme == "hdfs" else ""


def split_url(url: str) -> tuple[str, str]:
    """Return the NameNode's authority and the path. `#`, `?` and `%` are literal parts of the path."""
    authority, _, path = url.removeprefix("hdfs://").partition("/")
    if not authority:
        authority = get_luigi_setting("hdfs", "namenode_host")
        port = get_luigi_setting("hdfs", "namenode_port")
        if not authority:
            authority = _get_default_authority(read_site_properties())
        elif port:
            authority += f":{port}"
    return authority, posixpath.normpath("/" + path.lstrip("/"))


def qualify_url(url: str) -> str:
    """Return `url` with an explicit NameNode, so that Hadoop's tools and GRMS use the same one."""
    return "hdfs://" + "".join(split_url(url))


def _parse_authority(authority: str) -> tuple[str, int]:
    host, _, port = authority.partition(":")
    if not host or (port and not port.isdecimal()):
        raise OSError(
            f"hdfs://{authority}/ names no NameNode. Use hdfs://HOST:PORT/PATH, set namenode_host and "
            "namenode_port under [hdfs], or set HADOOP_CONF_DIR to Hadoop's config directory."
        )
    return host, int(port or DEFAULT_RPC_PORT)


def _get_web_port(properties: Mapping[str, str], key_suffix: str = "") -> int | None:
    port = properties.get(f"dfs.namenode.http-address{key_suffix}", "").rpartition(":")[2]
    return int(port) if port.isdecimal() and properties.get("dfs.http.policy") != "HTTPS_ONLY" else None


def resolve_namenodes(authority: str) -> list[NameNodeAddress]:
    """Return one NameNode, or every member of a high-availability nameservice."""
    properties = read_site_properties()
    if members := properties.get(f"dfs.ha.namenodes.{authority}"):
        addresses = []
        for member in members.split(","):
            key_suffix = f".{authority}.{member.strip()}"
            host, port = _parse_authority(properties.get(f"dfs.namenode.rpc-address{key_suffix}", ""))
            addresses.append(NameNodeAddress(host, port, _get_web_port(properties, key_suffix)))
        return addresses
    host, port = _parse_authority(authority)
    default_authority = _get_default_authority(properties)
    # The configured web port does not apply to another cluster.
    is_default_cluster = default_authority != "" and _parse_authority(default_authority) == (host, port)
    return [NameNodeAddress(host, port, _get_web_port(properties) if is_default_cluster else None)]
