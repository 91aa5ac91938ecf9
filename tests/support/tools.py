"""What some tests need from the machine."""

import os
import shutil

import pytest


def skip_unless_in_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    return shutil.which(name) or skip_unless_in_ci(f"{name} is not installed")
