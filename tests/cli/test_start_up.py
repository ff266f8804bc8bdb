"""What the command imports. Its time is measured by benchmarks/start_up.py."""

import subprocess
import sys

import pytest

from fedpriv.config import ModelConfig
from fedpriv.data.examples import Schema
from fedpriv.models.building import build_model
from fedpriv.models.built_in import MODELS
from fedpriv.models.sizes import count_weights
from fedpriv.models.weights import get_weights
from fedpriv.plan.statement import describe_plan
from fedpriv.server.dry_run import describe_run
from fedpriv.server.preparation import prepare
from fedpriv.server.session import plan_task

NEVER_NEEDED = {"ray", "sympy", "sklearn", "pyarrow", "pandas", "torch._dynamo", "torchvision"}
NEVER_NEEDED |= {"dp_accounting", "scipy.stats", "scipy.signal", "transformers"}
CENTRAL = ("--set=privacy.mechanism=bisr", "--set=privacy.sampling=fixed")


def imported(*arguments):
    script = (
        "import sys; from fedpriv.cli.main import main; status = main(sys.argv[1:]);"
        "print(*sys.modules); sys.exit(status)"
    )
    command = [sys.executable, "-c", script, "run", *arguments]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


@pytest.mark.parametrize(
    ("keys", "also"), [((), set()), (CENTRAL, {"numba"})], ids=["sstq", "bisr"]
)
def test_a_dry_run_imports_nothing_heavy(keys, also):
    heavy = NEVER_NEEDED | {"torch", "flwr", "matplotlib"} | also
    assert not heavy & imported("--dry-run", *keys)


@pytest.mark.slow
def test_a_plain_run_imports_only_what_it_uses(tmp_path):
    found = imported("--set=training.rounds=2", "--workers=0", "--out", tmp_path)
    assert "torch" in found and not NEVER_NEEDED & found


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 17)])
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in MODELS), ("mlp", {"hidden": 5}), ("convnet", {"width": 3})],
)
def test_a_count_of_weights_is_the_built_models(name, options, shape):
    schema = Schema("classification", shape, tuple(range(7)))
    count = count_weights(ModelConfig(name=name, options=options), schema)
    if count is not None or name in ("linear", "mlp", "convnet"):
        assert count == len(get_weights(build_model(name, options, schema)))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model.name": "convnet", "privacy.mechanism": "bisr", "data.validation": 0.2},
        {"model.name": "mlp", "model.options.hidden": [4, 4], "training.learning_rate": None},
    ],
)
def test_a_dry_run_gives_the_plan_of_the_real_run(small, keys):
    task, _ = prepare(small(keys))
    assert describe_run(small(keys)) == describe_plan(plan_task(task), task.caveats)
