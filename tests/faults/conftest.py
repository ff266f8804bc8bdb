"""The faults of release 0.1.0. Each test passes here, and fails there by one of its own assertions.

`make test-faults` checks both.
"""

import pytest

from ..deploy.conftest import init, no_docker, serve, write_table  # noqa: F401
from . import layouts


@pytest.fixture
def no_page(monkeypatch):
    """A page's plots take longer than a small run."""
    monkeypatch.setattr(layouts.publish, "report_page", lambda *_: "")
