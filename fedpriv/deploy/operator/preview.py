"""What `fedpriv run` does with a deployment's config, whose rows only the nodes have."""

from typing import Any

from fedpriv.config import Config
from fedpriv.deploy.operator.default_trust import with_default_trust
from fedpriv.errors import InputError
from fedpriv.plan.statement import describe_plan


def describe_study(config: Config, dry_run: bool) -> dict[str, Any]:
    if not dry_run:
        raise InputError(
            "this config describes rows, and names none. To simulate it, set data.dataset to a "
            "file. To train at the owners of the rows, give it to `fedpriv deploy init`"
        )
    if config.data.clients is None:
        raise InputError(
            "this config names no rows, and a plan depends on their number. Say how many people "
            "and sites you expect, as with --set data.clients=3000 --set data.nodes=3"
        )
    from fedpriv.deploy.operator.design import design  # it imports torch

    planned = design(with_default_trust(config), nodes=0)
    return describe_plan(planned.plan, planned.task.caveats)
