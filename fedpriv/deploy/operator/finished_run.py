"""What calibrating a deployment's run again needs, from the server's own files."""

from pathlib import Path

from fedpriv import plugins
from fedpriv.config import load_config
from fedpriv.data import conversion
from fedpriv.deploy import party_data
from fedpriv.deploy.layout import MANIFEST, Deployment
from fedpriv.errors import notice
from fedpriv.learning.models import build_model
from fedpriv.server.session import Task


def deployed_task(run_dir: Path, data: Path | None) -> Task | None:
    """The server's task, with the records of `data` if given; None if the run was not deployed."""
    run_dir = run_dir.resolve()
    if not (run_dir.parent / MANIFEST).is_file():
        return None
    deployment = Deployment.read(run_dir.parent)
    if deployment.run != run_dir:
        return None
    files = deployment.server
    plugins.add_folder(files.code)
    config, schema = load_config(files.config), party_data.read_schema(files.schema).schema
    test, records = party_data.read_held_out(files)
    if data is not None:
        owned = conversion.read_held_out(data, schema, config.data.client_column)
        records = owned.held_out(one_per_client=True)
        notice(f"the server cannot see who trained: make sure that nobody in {data} did")
    model = build_model(config.model.name, config.model.options, schema, trains=False)
    return Task(config, 0, schema, model, test, calibration=records)
