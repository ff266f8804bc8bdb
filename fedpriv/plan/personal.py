"""What the plan settles for clients that remember, or that are tested on rows of their own."""

from typing import Any

from fedpriv.accounting.parts import Budget, SurveyCost
from fedpriv.config import Config
from fedpriv.errors import InputError, notice
from fedpriv.plan.recipe import Recipe, algorithm_name
from fedpriv.sampling import SAMPLERS
from fedpriv.trust.seams import PrivacyPlan, TrustModel
from fedpriv.updates.algorithms.protocol import personalises
from fedpriv.updates.algorithms.registry import OPTIONS_UNDER_NOISE

# What testing takes of the training clients' budget: of 1/σ² where all is Gaussian, or else of ε.
_GAUSSIAN_SHARE, _PLAIN_SHARE = 0.1, 0.2


def algorithm_defaults(config: Config, trust: TrustModel) -> dict[str, Any]:
    training, name = config.training, algorithm_name(config)
    filled: dict[str, Any] = {}
    if trust.adjacency and name in OPTIONS_UNDER_NOISE:
        options = OPTIONS_UNDER_NOISE[name] | (training.algorithm_options or {})
        filled["training.algorithm_options"] = options
    if training.algorithm_options and not name:
        notice("training.algorithm_options is ignored: it needs training.algorithm")
        filled["training.algorithm_options"] = None
    if training.fine_tune_steps and not config.data.test_within:
        notice("training.fine_tune_steps is ignored: it needs data.test_within, to be measured")
        filled["training.fine_tune_steps"] = None
    return filled


def has_own_models(config: Config, recipe: Recipe) -> bool:
    training = config.training
    return bool(
        training.personal or training.fine_tune_steps or personalises(recipe.client_algorithm)
    )


def testing_within(
    config: Config, trust: TrustModel, survey: SurveyCost | None
) -> SurveyCost | None:
    """Where training clients are also tested, that takes a share of their budget, as a survey does.

    Its `whole` is what any survey of theirs has left.
    """
    privacy = config.privacy
    if config.public or not config.data.test_within:
        return None
    if privacy.epsilon is None:
        raise InputError(
            "with data.test_within, the same people train and are tested, within one budget. Set "
            "privacy.epsilon, or test on other clients with data.test"
        )
    if survey and survey.training:
        whole, gaussian = survey.training, survey.gaussian
    else:
        secret = getattr(SAMPLERS.get(privacy.sampling or ""), "secret", False)
        whole = Budget(privacy.epsilon, privacy.delta or 0.0)
        gaussian = not (secret or trust.sends_reports)
    share = _GAUSSIAN_SHARE if gaussian else _PLAIN_SHARE
    return SurveyCost.sharing(whole, share, gaussian=gaussian)


def check_memory(config: Config, trust: TrustModel, privacy: PrivacyPlan) -> None:
    """A state tells in which round its client reported, so nothing released may depend on one."""
    name = algorithm_name(config)
    if not (trust.hides_order and (name or config.training.personal)):
        return
    key = "training.algorithm" if name else "training.personal"
    leak = f"{key} keeps a state for each client, which would give the shuffle's order away"
    if privacy.guarantee and privacy.guarantee.reports > 1:
        raise InputError(
            f"{leak} in a second pass. Lower training.rounds to one pass, or set privacy.trust to "
            '"local"'
        )
    if config.data.test_within and not config.public:
        raise InputError(
            f"{leak} in the test. Use training.fine_tune_steps in its place, or set privacy.trust "
            'to "local"'
        )
