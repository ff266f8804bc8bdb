"""The server's view of its nodes: who is here now, and with how many clients."""

import time
from collections.abc import Mapping

from fedpriv.data.partitions import Indices
from fedpriv.deploy.containers.census import take_census
from fedpriv.deploy.containers.link_grid import LinkGrid
from fedpriv.deploy.containers.seats import Seats
from fedpriv.errors import notice
from fedpriv.noise.sampling import Sampler
from fedpriv.strategies.rounds import Cohorts

_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 30.0


class Fleet:
    def __init__(self, grid: LinkGrid, schema_digest: str, timeout: float) -> None:
        self._grid = grid
        self._schema_digest = schema_digest
        self._timeout = timeout
        # A node reads its file when it starts, so it is asked once for each time that it signs in.
        self._asked: dict[str, str] = {}
        self._counts: dict[str, int] = {}

    def present(self) -> dict[str, int]:
        """The clients of each node that is online and has told their number."""
        online, ids = self._grid.sign_ins(), self._grid.ids
        if new := [name for name, since in online.items() if self._asked.get(name) != since]:
            told = take_census(
                self._grid, map(ids.__getitem__, new), self._schema_digest, self._timeout
            )
            for name in new:
                self._counts.pop(name, None)
                if ids[name] in told:
                    self._asked[name], self._counts[name] = online[name], told[ids[name]]
        return {name: self._counts[name] for name in online if name in self._counts}

    def gather(self, grace: float) -> dict[str, int]:
        """Wait for one node, and then up to `grace` seconds for the others."""
        began, first, complained = time.monotonic(), None, False
        while True:
            counts, now = self.present(), time.monotonic()
            first = (first or now) if counts else None
            missing = sorted(set(self._grid.ids) - set(counts))
            if first is not None and (not missing or now - first >= grace):
                return counts
            if now - began > _PATIENCE_SECONDS and not complained:
                notice(f"waiting for the nodes {', '.join(missing)}")
                complained = True
            time.sleep(_POLL_SECONDS)

    def cohorts(self, sampler: Sampler, seats: Seats) -> Cohorts:
        """No round begins while every node is away: it would use up its place for nothing."""

        def choose(round: int, _grid: object) -> Mapping[int, Indices]:
            counts = self.gather(grace=0)
            for name, count in counts.items():
                seats.take(name, count)
            return {
                self._grid.ids[name]: slots[slots < counts[name]]
                for name, slots in seats.slots(sampler.cohort(round)).items()
                if name in counts
            }

        return choose
