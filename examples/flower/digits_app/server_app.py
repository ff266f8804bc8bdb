"""The server: it averages what the nodes send, and tests the model on images of its own."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

from digits_app.task import NODES, accuracy, make_model
from fedpriv.strategies import LocalDP

app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = make_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": accuracy(model)})


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config.get("num-server-rounds", 2)  # only `flwr run` fills run_config
    strategy = LocalDP(epsilon=8, nodes=NODES)
    start = ArrayRecord(make_model().state_dict())
    result = strategy.start(grid, start, num_rounds=rounds, evaluate_fn=evaluate)
    print(f"accuracy {result.evaluate_metrics_serverapp[rounds]['accuracy']:.3f}")
