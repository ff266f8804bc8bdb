"""What a deployed server knows of its task, from its own files."""

from dataclasses import replace

from fedpriv import plugins
from fedpriv.config import Config, load_config
from fedpriv.data.examples import Examples
from fedpriv.deploy import party_data
from fedpriv.deploy.layout import ServerFolder
from fedpriv.deploy.study import deployable
from fedpriv.learning.models import build_model
from fedpriv.plan.data_defaults import with_calibration_delta
from fedpriv.server.calibration.in_run import check_calibration
from fedpriv.server.calibration.spend_book import SpendBook
from fedpriv.server.session import Task

_TWO_OWNERS = "A person whose data lies with two owners is two clients, and spends ε at each."


def read_task(files: ServerFolder, *, trains: bool = True) -> Task:
    """Its `clients` are 0 unless the config plans a number."""
    plugins.add_folder(files.code)
    config, public = deployable(load_config(files.config)), party_data.read_schema(files.schema)
    caveats = (*public.caveats, _TWO_OWNERS)
    public = party_data.PublicSchema(public.schema, caveats)
    task = make_task(config, public, *party_data.read_held_out(files), trains=trains)
    return replace(task, spend_book=SpendBook(files.spend_book))


def make_task(
    config: Config,
    public: party_data.PublicSchema,
    test: Examples,
    records: Examples | None,
    *,
    trains: bool = True,
) -> Task:
    config = with_calibration_delta(config)
    check_calibration(config, public.schema, records)
    # Built from the same public seed as on the nodes, so that frozen parameters agree.
    model = build_model(config.model.name, config.model.options, public.schema, trains=trains)
    clients = config.data.clients or 0
    return Task(config, clients, public.schema, model, test, None, records, public.caveats)
