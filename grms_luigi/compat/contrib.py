"""Import `luigi.contrib.hadoop` and `luigi.contrib.mysqldb` from here.

Luigi 3.7.1 to 3.8.1 ship without `contrib/mrrunner.py`, so the first does not import. Luigi uses only that module's
`__file__`, as the script to run on the nodes, so a stub that points to GRMS's script fixes it. Both modules also log
warnings about S3, GCS and mysql-connector, which GRMS does not use.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from grms_luigi.compat.luigi_internals import disable_luigi_logging

NODE_SCRIPT = Path(__file__).parent.parent / "mapreduce" / "hadoop" / "mrrunner.py"

if "luigi.contrib.mrrunner" not in sys.modules and not find_spec("luigi.contrib.mrrunner"):
    _stub = ModuleType("luigi.contrib.mrrunner")
    _stub.__file__ = str(NODE_SCRIPT)
    sys.modules["luigi.contrib.mrrunner"] = _stub

with disable_luigi_logging():
    from luigi.contrib import hadoop, mysqldb

__all__ = ["NODE_SCRIPT", "hadoop", "mysqldb"]
