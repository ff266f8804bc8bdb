"""The steps of a deployment, as its operator and its owners would take them in turn."""

import math
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from fedpriv.clients.ledger import Ledger, history
from fedpriv.clients.policy import read_policy
from fedpriv.config import Config
from fedpriv.data.tables.reading import operator_notice
from fedpriv.deploy.containers.link import Link
from fedpriv.deploy.containers.server.server_service import serve
from fedpriv.deploy.invitation import REQUEST_FILE
from fedpriv.deploy.layout import DEFAULT_LISTEN, Deployment, NodeFolder
from fedpriv.deploy.operator import members, setup, studies
from fedpriv.deploy.operator.orders import JobOrder
from fedpriv.deploy.owner import consent, joining
from fedpriv.deploy.owner.features import provide_model
from fedpriv.deploy.owner.usability import Usability
from fedpriv.deploy.party_data import read_public
from fedpriv.deploy.trial.direct_link import DirectLink
from fedpriv.errors import InputError, notices
from fedpriv.runs.folder import RunFolder


@dataclass
class Parties:
    """Each owner agrees to every job, and raises the cap for it."""

    out: Path
    name: str
    as_it_is: bool
    _usability: dict[str, Usability] = field(default_factory=dict, init=False)

    @property
    def _operator(self) -> Deployment:
        return Deployment.read(self.out / "operator")

    def _home(self, site: str) -> Path:
        return self.out / "owners" / site

    def _node(self, site: str) -> NodeFolder:
        return Deployment.read(self._home(site)).node(site)

    def begin(self, config: Config, order: JobOrder, sites: Mapping[str, joining.Rows]) -> None:
        manifest = setup.new_manifest([], None, DEFAULT_LISTEN)
        setup.create(config, self.name, self.out / "operator", manifest, order)
        self._enrol_all(sites)

    def move_on(self, config: Config, order: JobOrder) -> None:
        studies.begin_next(self._operator, config, self.name, abandon=True, order=order)
        self._enrol_all(dict.fromkeys(self._usability, joining.Rows()))

    def _enrol_all(self, sites: Mapping[str, joining.Rows]) -> None:
        for site, rows in sites.items():
            try:
                self._enrol(site, replace(rows, as_it_is=self.as_it_is))
            except InputError as error:
                hint = ". For NAME.csv, a trial takes NAME.mapping.toml" * (
                    "--mapping" in str(error)
                )
                raise InputError(f"site {site}: {error}{hint}") from None
        roster = self._operator.path / "roster.json"
        members.roster(self._operator).write(roster)
        for site in sites:
            consent.approve(Deployment.read(self._home(site)), roster)

    def _enrol(self, site: str, rows: joining.Rows) -> None:
        with tempfile.TemporaryDirectory(dir=self.out) as letter, notices(keep=lambda _: False):
            members.invite(self._operator, site, Path(letter))
            _, self._usability[site] = joining.join(Path(letter), self._home(site), rows)
        members.admit(self._operator, self._home(site) / REQUEST_FILE)
        node = self._node(site)
        provide_model(node, read_public(node.schema))
        cap = consent.needed_cap(node)
        consent.allow(node, cap.epsilon if cap else None, cap.delta if cap else None)

    def run(self, job: str) -> dict[str, Any]:
        """Returns the summary. The run's folder is copied, since the next job moves it."""
        operator = self._operator
        link = DirectLink({site: self._node(site) for site in self._usability})
        serve(operator.server, operator.run, cast(Link, link))
        shutil.copytree(operator.run, self.out / job, ignore=shutil.ignore_patterns("state"))
        return RunFolder(operator.run).read_summary()

    def accounts(self) -> dict[str, dict[str, Any]]:
        """Each site's clients, the most that any has spent, and on what. No row decides these."""
        accounts = {}
        for site, found in self._usability.items():
            operator_notice(f"site {site}: {found.usable:,} of {found.rows:,} rows are usable")
            node = self._node(site)
            ledger = Ledger.open(node.ledger)
            most = ledger.usage(read_policy(node.policy).cap.adjacency).most
            spends = [
                _finite({key: study[key] for key in ("job", "clients", "epsilon", "delta")})
                for study in history.by_study(ledger)
            ]
            accounts[site] = {"clients": len(found.ids), **_finite(asdict(most)), "spends": spends}
        return accounts

    def remove(self) -> None:
        """Their folders hold copies of the rows, and the secrets of any job that has failed."""
        for name in ("owners", "operator"):
            shutil.rmtree(self.out / name)


def _finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {key: None if value == math.inf else value for key, value in figures.items()}
