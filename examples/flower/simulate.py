"""Run the app in Flower's own simulation, without the contacts that `flwr run` makes outside."""

from digits_app import client_app, server_app
from digits_app.task import NODES

import fedpriv

if __name__ == "__main__":
    fedpriv.run_flower(server_app.app, client_app.app, nodes=NODES)
