"""On the PYTHONPATH, this makes Python look to GRMS as it does on Windows. Libraries still get what Linux has."""

import builtins
import mmap
import multiprocessing
import os
import signal
import sys

MISSING_MODULES = {"fcntl", "grp", "pwd", "resource", "termios"}
MISSING_NAMES = {
    os: "chown fchmod fchown fork getgid geteuid getuid killpg mkfifo nice posix_fadvise pread register_at_fork "
    "sched_getaffinity setsid statvfs sysconf uname O_DIRECTORY O_NOFOLLOW O_NONBLOCK",
    mmap: "MADV_DONTNEED MADV_SEQUENTIAL MADV_WILLNEED MAP_SHARED PROT_READ",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm",
}


def is_called_by_grms():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("grms_luigi")


def hide_attributes(module, names):
    hidden_attributes = {name: vars(module).pop(name) for name in names if name in vars(module)}

    def get_attribute(name):
        if name not in hidden_attributes or is_called_by_grms():
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return hidden_attributes[name]

    module.__getattr__ = get_attribute


def import_if_available(name, *arguments, original_import=builtins.__import__, **options):
    if name in MISSING_MODULES and is_called_by_grms():
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return original_import(name, *arguments, **options)


for module, names in MISSING_NAMES.items():
    hide_attributes(module, names.split())
os.process_cpu_count = os.cpu_count  # as `os` defines it where there is no sched_getaffinity
builtins.__import__ = import_if_available
multiprocessing.set_start_method("spawn")
for method in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[method]
