"""A node: it trains the model that it receives on its own images."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app.task import fit, load_share, make_model
from fedpriv.clients import PrivacyMod

app = ClientApp(mods=[PrivacyMod(epsilon=8, ledger="ledger.sqlite")])


@app.train()
def train(message: Message, context: Context) -> Message:
    model = make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = load_share(context.node_config["partition-id"])
    metrics = MetricRecord({"loss": fit(model, inputs, labels), "num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
