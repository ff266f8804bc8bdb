"""The config and its names are resolved once, and a class's name means one thing."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import fedpriv
from fedpriv.compressors.registry import LOCAL_MECHANISMS
from fedpriv.noise.mechanisms import CENTRAL_MECHANISMS
from fedpriv.sampling import SAMPLERS
from fedpriv.tasks.objectives import _OBJECTIVES
from fedpriv.trust import TRUST_MODELS

NAMES = {*TRUST_MODELS, *SAMPLERS, *LOCAL_MECHANISMS, *CENTRAL_MECHANISMS, *_OBJECTIVES}
AFTER_THE_PLAN = (
    "clients/",
    "runtime/",
    "trust/",
    "updates/",
    "analyses/",
    "reports/",
    "server/app",
    "server/session",
)
ALLOWED = {
    "data/schemas.py": set(_OBJECTIVES),  # resolves data.task
    "experiments/sweep/spends.py": {"poisson"},  # resolves a stored statement
    "clients/policy.py": set(TRUST_MODELS),  # an owner's allow-list
    "config/_checking.py": {"none"},  # resolves data.public
    "clients/mod.py": {"central"},  # the same
    "updates/clip_rules.py": {"none"},  # a clip, not a mechanism
    "upgrades/editions.py": {"none"},  # resolves a stored config
    "updates/precision.py": {"none"},  # a setting of torch's
}


def compared(source):
    tests = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Compare | ast.MatchValue))
    operands = (
        operand
        for test in tests
        for operand in ([test.left, *test.comparators] if hasattr(test, "left") else [test.value])
    )
    parts = (part for operand in operands for part in getattr(operand, "elts", [operand]))
    return {part.value for part in parts if isinstance(part, ast.Constant)} & NAMES


def test_the_search_finds_each_way_to_compare():
    source = 'a == "bisr" or b in ("local", c)\nmatch d:\n    case "poisson": pass'
    assert compared(source) == {"bisr", "local", "poisson"}


@pytest.fixture(scope="module")
def sources():
    package = Path(fedpriv.__file__).parent
    folders = [package, *(package / name for name in ("server", "clients", "strategies"))]
    found = {
        p.relative_to(package).as_posix(): p.read_text() for f in folders for p in f.rglob("*.py")
    }
    assert {"server/app.py", "trust/central.py"} <= set(found)
    return found


def test_only_resolvers_and_allow_lists_compare_names(sources):
    found = {name: compared(text) - ALLOWED.get(name, set()) for name, text in sources.items()}
    assert not {name: names for name, names in found.items() if names}


def test_rules_say_what_to_fill_in_and_leave_the_config_alone(sources):
    filling = {name for name, text in sources.items() if "config.replace(" in text}
    assert {name for name in filling if name.startswith("plan/")} == {
        "plan/data_defaults.py",
        "plan/defaults.py",
        "plan/surveying.py",  # a copy, to find whom a survey may ask
    }
    assert not [name for name in filling if name.startswith(AFTER_THE_PLAN)]


def test_no_two_public_classes_share_a_name(sources):
    classes = Counter(re.findall(r"^class ([A-Z]\w*)", "\n".join(sources.values()), re.MULTILINE))
    assert classes["Plan"] and not [name for name, count in classes.items() if count > 1]
