"""The environment that keeps Flower and Ray from contacting other hosts.

Ray's probes of cloud metadata services have no variable; `fedpriv.runtime.ray_launcher` stops them.
"""

import os
import sys

SILENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# Without this, Ray finds its own address by opening a socket towards a public DNS server.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def silence_telemetry() -> None:
    """Apply `SILENT` to this process and its children, even if Flower is already imported."""
    os.environ.update(SILENT)
    telemetry = sys.modules.get("flwr.supercore.telemetry")
    if telemetry is not None:
        vars(telemetry)["FLWR_TELEMETRY_ENABLED"] = "0"
