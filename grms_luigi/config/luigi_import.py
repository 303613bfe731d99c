"""Imports Luigi before any other module does, to report in one line why it could not read its config.

The `luigi` command imports Luigi before GRMS, so there such an error is Luigi's own.
"""

import configparser
import sys
import warnings
from pathlib import Path

from grms_luigi.config.files import check_config_files
from grms_luigi.errors import GrmsError

# `check_config_files` raises for both of these conditions.
warnings.filterwarnings("ignore", "Config (file does not exist|for .* parser added)", module="luigi")
try:
    import luigi  # noqa: F401
except configparser.Error, ValueError, ImportError:
    try:
        check_config_files()
    except GrmsError as error:
        if Path(sys.argv[0]).stem == "grms":
            raise SystemExit(f"grms: {error}") from None
        raise error from None
    raise
