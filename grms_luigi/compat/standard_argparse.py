"""Import this before any module that imports `argparse`.

snakebite depends on the package `argparse`, a copy of the module from 2015. In a virtual environment the standard
library shadows it. After `pip install --target`, as for AWS Lambda, it shadows the standard library's module.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_standard_spec = PathFinder.find_spec("argparse", [os.path.dirname(os.__file__)])
_visible_spec = find_spec("argparse")
if _standard_spec and _standard_spec.loader and _visible_spec and _visible_spec.origin != _standard_spec.origin:
    sys.modules["argparse"] = module_from_spec(_standard_spec)
    _standard_spec.loader.exec_module(sys.modules["argparse"])
