"""Central DP in pfl, with data held as tensors and no metrics from clients."""

from collections.abc import Callable

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from task import client_examples


def train(server, data, sigma: float, after_round: Callable[[], None]) -> None:
    """Trains `server.model`, by local epochs or else by one gradient a client."""
    module, training = server.model, server.config.training
    torch.set_num_threads(1)
    np.random.seed(0)  # pfl's processes must draw the same noise

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            after_round()
            return False, Metrics()

    def loss(inputs, labels):
        return torch.nn.functional.cross_entropy(module(inputs), labels)

    module.to(training.device).train().loss = loss
    module.metrics = lambda inputs, labels: {"examples": Weighted.from_unweighted(len(labels))}
    users = [
        Dataset(tuple(part.to(training.device) for part in client_examples(data, client)))
        for client in range(data.clients)
    ]
    population = FederatedDataset(
        users.__getitem__, get_user_sampler("minimize_reuse", list(range(data.clients)))
    )
    mechanism = GaussianMechanism(server.config.privacy.clip, sigma)
    epochs = training.local_epochs
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=training.rounds,
            evaluation_frequency=training.rounds,
            train_cohort_size=training.clients_per_round,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(population, None, [CentrallyAppliedPrivacyMechanism(mechanism)]),
        model=PyTorchModel(
            module, torch.optim.SGD, torch.optim.SGD(module.parameters(), training.learning_rate)
        ),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=training.local_learning_rate if epochs else 1.0,
            local_num_epochs=epochs or 1,
            local_batch_size=training.batch_size if epochs else None,
        ),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    module.cpu().eval()
