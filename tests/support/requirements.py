"""Tests that need a server or a program."""

import os

import pytest


def require_dependency(available, description):
    """Skip the test unless `available`. In CI, fail it instead."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {description}")
    pytest.skip(f"needs {description}")
