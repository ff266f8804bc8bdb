"""Starting Ray, the pool of workers, and its Grid. Private: not part of the public API."""

from fedpriv import offline as _offline

_offline.silence_telemetry()
