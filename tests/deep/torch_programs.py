"""Usage: python -m tests.deep.torch_programs LIBRARY

Runs a program on torch, with `accelerate` and under `enable`, and compares the results. Each program calls `prepare`
on its network as soon as it can reach it, and imports its library itself.
"""

import sys
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pylstm.torch import accelerate, enable
from tests.compare import assert_close


class Classifier(nn.Module):
    def __init__(self, layer_class=nn.LSTM, dropout=0.0):
        super().__init__()
        self.rnn, self.head = layer_class(4, 16, 2, batch_first=True, dropout=dropout), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def create_loader():
    x = torch.randn(64, 12, 4)
    return DataLoader(TensorDataset(x, x[:, -1, :3].argmax(1)), 16)


def run_lightning(prepare):
    """Training with validation, dropout, clipping and weight averaging, then prediction from a checkpoint."""
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Classifier(dropout=0.2)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            validation_losses.append(self.training_step(batch))

        def predict_step(self, batch):
            return self.network(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)

    task, loader, validation_losses = Task(), create_loader(), []
    prepare(task, frozen=True)
    callbacks = [lightning.pytorch.callbacks.StochasticWeightAveraging(0.1, 2, device=None)]
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=4, gradient_clip_val=1, callbacks=callbacks, **options)
    trainer.fit(task, loader, loader)
    return validation_losses, trainer.predict(task, loader, ckpt_path=trainer.checkpoint_callback.best_model_path)


def run_darts(prepare):
    """The network is built inside `fit`. The forecasts use Monte Carlo dropout."""
    from darts import TimeSeries
    from darts.models import BlockRNNModel, RNNModel

    series, forecasts = TimeSeries.from_values(np.sin(np.arange(120) / 5)), []
    trainer = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"input_chunk_length": 12, "n_rnn_layers": 2, "dropout": 0.1, "n_epochs": 2, "random_state": 0}
    for model in (
        RNNModel(model="LSTM", training_length=20, pl_trainer_kwargs=trainer, **options),
        BlockRNNModel(model="GRU", output_chunk_length=3, pl_trainer_kwargs=trainer, **options),
    ):
        model.fit(series)
        prepare(model.model)
        forecasts.append(model.predict(6, mc_dropout=True).all_values())
    return forecasts


def run_sb3_contrib(prepare):
    """Single-step rollouts alternate with training."""
    from sb3_contrib import RecurrentPPO

    options = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "policy_kwargs": {"lstm_hidden_size": 32}}
    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu", **options)
    prepare(agent.policy)
    agent.learn(96)
    return list(agent.policy.parameters())


def run_opacus(prepare):
    """The validator finds nn.LSTM by its exact class, and replaces it."""
    from opacus import PrivacyEngine
    from opacus.validators import ModuleValidator

    model, loader = Classifier(), create_loader()
    prepare(model)
    before, error_count = model(loader.dataset.tensors[0]), len(ModuleValidator.validate(model))
    model = ModuleValidator.fix(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"noise_multiplier": 0.5, "max_grad_norm": 1.0, "poisson_sampling": False}
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model, optimizer=optimizer, data_loader=loader, **options
    )
    for x, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return before, error_count, list(model.parameters())


def run_captum(prepare):
    from captum import attr

    model, x = Classifier(nn.GRU).eval(), torch.randn(8, 12, 4)
    prepare(model)
    methods = [attr.IntegratedGradients(model), attr.DeepLift(model), attr.Saliency(model), attr.FeatureAblation(model)]
    return [method.attribute(x, target=1) for method in (*methods, attr.LayerIntegratedGradients(model, model.head))]


def run_speechbrain(prepare):
    """Packed layers with relative lengths, and a stack of cells."""
    from speechbrain.nnet import RNN

    x, lengths = torch.randn(40, 10, 6), torch.linspace(0.3, 1, 40)
    options = {"input_shape": x.shape, "num_layers": 2, "dropout": 0.1, "bidirectional": True}
    layers, cell = [RNN.LSTM(8, **options), RNN.GRU(8, **options)], RNN.LSTMCell(8, input_size=6, num_layers=2)
    prepare(model := nn.ModuleList([*layers, cell]))
    outputs = [*(layer(x, lengths=lengths)[0] for layer in layers), cell(x[:, 1], cell(x[:, 0])[1])[0]]
    return outputs, torch.autograd.grad(sum(y.square().mean() for y in outputs), list(model.parameters()))


def run_ptflops(prepare):
    """It counts operations by exact class."""
    from ptflops import get_model_complexity_info

    prepare(model := Classifier())
    return get_model_complexity_info(model, (12, 4), print_per_layer_stat=False, as_strings=False)


def compare_runs(program):
    def run_seeded(prepare=lambda model, **options: None):
        torch.manual_seed(0)
        return program(prepare)

    reports, expected = [], run_seeded()
    results = [run_seeded(lambda model, **options: reports.append(accelerate(model, **options)))]
    with enable() as report:
        results.append(run_seeded())
    assert_close(results, [expected] * 2, 1e-4)
    for each in (*reports, report):
        print(each)
        assert any(calls.get("pylstm") for calls in each.calls.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    compare_runs(globals()[f"run_{sys.argv[1]}"])
