"""Flower's own simulation, on a private Ray that contacts no other host."""

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedpriv.runtime.pool import usable_cores
from fedpriv.runtime.ray_launcher import NO_TPU, Workers, loopback_only, ray_session
from fedpriv.runtime.relay import relayed


def run_stock_simulation(
    server_app: ServerApp, client_app: ClientApp, nodes: int, workers: int | None
) -> None:
    """Flower uses the Ray that it finds running. `init_args` guard any other that it starts."""
    cpus = workers or min(nodes, usable_cores())
    with (
        loopback_only(),
        ray_session(cpus, None, Workers(foreign=True)),
        relayed(client_app) as app,
    ):
        from flwr.simulation import run_simulation

        run_simulation(
            server_app,
            app,
            nodes,
            backend_config={
                "init_args": {"address": "local", "resources": dict(NO_TPU)},  # type: ignore[dict-item]
                "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
            },
        )
