"""The update rules and learning-rate schedules of ScaledAdam and Muon."""

import pytest
import torch

from khumbu.config.recipe import TrainConfig
from khumbu.training.optim.optimizers import Muon, ScaledAdam

LEARNING_RATE = 0.01


def run_optimizer_steps(optimizer_class, initial_weight, gradients):
    """Return a hidden weight matrix after one optimizer step for each of `gradients`."""
    output_dim, input_dim = initial_weight.shape
    model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(input_dim, output_dim, bias=False)})
    model.encoder.weight.data = initial_weight.clone()
    optimizer = optimizer_class(model, TrainConfig(weight_decay=0))
    for step, gradient in enumerate(gradients):
        model.encoder.weight.grad = gradient.clone()
        optimizer.step(step, LEARNING_RATE)
    return model.encoder.weight.detach()


def test_scaled_adam_update_is_proportional_to_parameter_rms():
    torch.manual_seed(0)
    weight = torch.randn(6, 4)
    gradients = torch.randn(8, 6, 4)
    rescaled_result = run_optimizer_steps(ScaledAdam, weight / 50, 50 * gradients) * 50
    torch.testing.assert_close(rescaled_result, run_optimizer_steps(ScaledAdam, weight, gradients))

    adam_update = weight.square().mean().sqrt() * gradients[0].sign()
    scale_update = 0.1 * (weight * gradients[0]).sum().sign() * weight
    expected_weight = weight - 0.1 * LEARNING_RATE * (adam_update + scale_update)
    torch.testing.assert_close(run_optimizer_steps(ScaledAdam, weight, gradients[:1]), expected_weight)


def test_eden_schedule_warms_up_and_decays_with_steps_and_epochs():
    optimizer = ScaledAdam(torch.nn.Linear(2, 2), TrainConfig(lr_epochs=3))
    assert optimizer.get_learning_rate(step=0, epoch=0, progress=0) == pytest.approx(0.0045)
    assert optimizer.get_learning_rate(step=7500, epoch=0, progress=0) == pytest.approx(0.045 / 2**0.25)
    assert optimizer.get_learning_rate(step=7500, epoch=3, progress=0) == pytest.approx(0.045 / 2**0.5)


def test_muon_update_is_orthogonal_factor_of_gradient():
    torch.manual_seed(0)
    gradient = torch.randn(25, 8) * torch.logspace(-1, 0, 8)
    left_vectors, _, right_vectors = torch.linalg.svd(gradient, full_matrices=False)
    updated_weight = run_optimizer_steps(Muon, torch.zeros(25, 8), [gradient])
    update_in_singular_basis = left_vectors.T @ updated_weight @ right_vectors.T / -LEARNING_RATE
    torch.testing.assert_close(update_in_singular_basis, torch.eye(8), atol=0.35, rtol=0)


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("optimizer_class", [Muon, ScaledAdam])
def test_non_finite_gradient_leaves_weights_unchanged(optimizer_class, non_finite_value):
    gradients = torch.ones(4, 3, 3)
    gradients[::2, 0, 0] = non_finite_value
    weights_by_step_count = {
        step_count: run_optimizer_steps(optimizer_class, torch.ones(3, 3), gradients[:step_count])
        for step_count in (2, 3, 4)
    }
    assert torch.equal(weights_by_step_count[2], weights_by_step_count[3])
    assert weights_by_step_count[4].lt(weights_by_step_count[3]).all()
