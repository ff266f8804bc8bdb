"""A deployed node: it checks its owner's files, and only then connects and answers."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedpriv import plugins
from fedpriv.clients.app import read_request, reply_to
from fedpriv.clients.guarded import GuardedNode
from fedpriv.clients.policy import Policy, read_policy
from fedpriv.deploy import keys
from fedpriv.deploy.activity import Journal, printable
from fedpriv.deploy.containers import census, executor, logs
from fedpriv.deploy.containers.supernode import SuperNode
from fedpriv.deploy.layout import PRIVATE_CAUSE, NodeFolder
from fedpriv.deploy.owner.adoption import adopted_ledger
from fedpriv.deploy.owner.rows import usable_clients
from fedpriv.deploy.party_data import read_schema
from fedpriv.errors import InputError, Refusal
from fedpriv.files import read_bytes
from fedpriv.learning.weights import Vector
from fedpriv.wire import Record, Request

# The keys of a policy that a running node can follow. The others say how its file was read.
_LIVE_KEYS = {
    *("trust", "honest_nodes", "epsilon", "delta", "adjacency"),
    *("mechanisms", "models", "options"),
}


class _Handler:
    """A `GuardedNode` under the policy as it stands at each request."""

    def __init__(self, files: NodeFolder) -> None:
        self._files = files
        self._policy = read_policy(files.policy)
        self.ledger = adopted_ledger(files)
        self._ledger_id = self.ledger.identity().id
        self.public = read_schema(files.schema)
        try:
            with logs.kept_private(files.notes):
                self._data, self.ids = usable_clients(files, self.public.schema, self._policy)
        except Exception as error:
            raise _Unreadable(str(error)) from None
        self._node = self._guarded(self._policy)

    def _guarded(self, policy: Policy) -> GuardedNode:
        if any(map(plugins.is_reference, (*policy.models, *policy.mechanisms))):
            plugins.add_folder(self._files.code)
        node = GuardedNode(self._data, self.ids, policy, self.ledger)
        node.warm_up()
        logs.say(
            f"{len(self.ids):,} clients, each capped at ε = {policy.epsilon:g}, "
            f"δ = {policy.delta:g}"
        )
        return node

    def __call__(self, request: Request, weights: Vector) -> dict[str, Record]:
        if self.ledger.identity().id != self._ledger_id:
            adopted_ledger(self._files)
        try:
            policy = read_policy(self._files.policy)
            if policy != self._policy:
                if policy.model_dump(exclude=_LIVE_KEYS) != self._policy.model_dump(
                    exclude=_LIVE_KEYS
                ):
                    raise Refusal("the owner has changed the policy, and must restart the node")
                self._node, self._policy = self._guarded(policy), policy
        except InputError as error:
            logs.note(str(error))
            raise Refusal("the owner's policy has a mistake") from None
        return self._node(request, weights)


class _Unreadable(InputError):
    """The data file was refused. The text may quote it."""


def build_app(files: NodeFolder) -> ClientApp:
    """Every mistake in the owner's files ends here, before the server has heard of the node."""
    handler = _Handler(files)
    app, named = ClientApp(), set[str]()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        request, weights = read_request(message)
        reply = reply_to(message, handler(request, weights))
        run, title = request.terms.run, executor.setting(message, census.TITLE)
        if run not in named and isinstance(title, str):
            handler.ledger.name_study(run, printable(title, 80))
            named.add(run)
        return reply

    census.add_queries(app, len(handler.ids), handler.public.digest, handler.ledger.end_runs)
    return app


def serve(files: NodeFolder, link: str) -> None:
    with files.exclusive():
        files.notes.unlink(missing_ok=True)
        supernode = SuperNode(link, read_bytes(files.authority), keys.read_node_key(files))
        try:
            app = build_app(files)
        except _Unreadable:
            raise InputError(f"{PRIVATE_CAUSE} {files.notes}") from None
        journal = Journal.of(files)
        supernode.serve(lambda message: _answer(app, message, files, journal))


def _answer(app: ClientApp, message: Message, files: NodeFolder, journal: Journal) -> Message:
    kind, round = message.metadata.message_type, message.metadata.group_id
    subject = printable(f"round {round}" if round else kind, 40)
    logs.say(f"received {subject}")
    with logs.kept_private(files.notes):
        reply = executor.answer(app, message)
    if not reply.has_error():
        journal.contact().answered()
    elif journal.contact().refused(reply.error.reason):
        logs.note(f"refused {subject}: {journal.contact().refusal}")
    journal.save()
    return reply
