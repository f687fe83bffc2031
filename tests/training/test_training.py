"""The training step and loop: losses, gradient accumulation, precision, convergence and checkpoint averaging."""

from types import SimpleNamespace

import pytest
import torch
from runs import NO_AUGMENTATION, TEXTS, clone_weights, make_training_setup, pop_gradient

from khumbu.config.recipe import TrainConfig
from khumbu.losses import lattice
from khumbu.training.averaging import average_checkpoints
from khumbu.training.checkpoints import CheckpointManager, read_weights
from khumbu.training.distributed.context import DistributedContext
from khumbu.training.loop import run_training_loop
from khumbu.training.optim.optimizers import make_optimizer

ZIPFORMER_MODEL = {"encoder": "zipformer"}


@pytest.mark.parametrize("texts", [["", ""], ["a" * 9, ""]])
def test_empty_and_maximum_length_transcripts_have_finite_losses(tmp_path, texts):
    trainer, training_set, _ = make_training_setup(tmp_path, texts)
    # Each epoch draws new tempo factors, which must not shorten an utterance below its min_frame_count.
    for epoch_index in range(10):
        batch = training_set.make_epoch(epoch_index)[0]
        result = trainer.train_step([batch], step=epoch_index, learning_rate=0.01, warmup_fraction=1)
        assert result.update_applied
        assert all(loss.isfinite().all() for loss in result.losses.values())


def test_cr_ctc_gradient_matches_reference_implementation(tmp_path):
    consistency_weight = 0.2
    trainer, training_set, _ = make_training_setup(
        tmp_path,
        model={"heads": "ctc", "light": {"dropout": 0}},
        loss={"consistency_weight": consistency_weight},
        batch_seconds=3,
    )
    batch = training_set.make_epoch(0)[0]
    assert batch.utterance_ids[::2] == batch.utterance_ids[1::2]
    assert not torch.equal(batch.features[::2], batch.features[1::2])
    trainer.accumulate_gradients([batch], warmup_fraction=1)
    actual_gradient = pop_gradient(trainer)

    reference_loss = 0
    encoder_out, output_lengths = trainer.model.encoder(batch.features, batch.feature_lengths)
    for row, (target_length, output_length) in enumerate(zip(batch.target_lengths, output_lengths, strict=True)):
        other_view_row = row ^ 1
        log_probs = trainer.model.compute_ctc_log_probs(encoder_out[row, :output_length])
        other_log_probs = trainer.model.compute_ctc_log_probs(encoder_out[other_view_row, :output_length]).detach()
        targets = batch.targets[row, :target_length]
        ctc_loss = torch.nn.functional.ctc_loss(log_probs, targets, output_length, target_length, reduction="sum")
        kl_divergence = (other_log_probs.exp() * (other_log_probs - log_probs)).sum()
        reference_loss += ctc_loss / 2
        reference_loss += consistency_weight * kl_divergence / 2
    reference_loss.backward()
    torch.testing.assert_close(actual_gradient, pop_gradient(trainer), atol=1e-3, rtol=1e-3)


def make_empty_posteriors(scores, *arguments):
    """Return uninitialized tensors with the shapes of a lattice kernel's total scores and posteriors."""
    return scores.new_empty(len(scores)), torch.empty_like(scores)


@pytest.mark.parametrize("model_settings", [{"encoder": "light"}, {"encoder": "zipformer", "causal": True}], ids=str)
def test_train_step_does_not_synchronize_with_device(tmp_path, monkeypatch, device, model_settings):
    """Without a GPU, the test uses the meta device, on which reading a tensor's values raises an error."""
    trainer, training_set, _ = make_training_setup(
        tmp_path, TEXTS, model_settings, {"consistency_weight": 0.2}, device=str(device)
    )
    batch = training_set.make_epoch(0)[0]
    if device.type == "cuda":
        batch = batch.pin_memory()
        trainer.train_step([batch], step=0, learning_rate=0.01, warmup_fraction=1)
        torch.cuda.set_sync_debug_mode("error")
    else:
        mock_kernels = SimpleNamespace(
            compute_ctc_posteriors=make_empty_posteriors, compute_transducer_posteriors=make_empty_posteriors
        )
        monkeypatch.setattr(lattice, "get_kernel_module", lambda device_type: mock_kernels)
        trainer.optimizer = make_optimizer(trainer.model.to("meta"), trainer.config)
    try:
        results = [trainer.train_step([batch], step, learning_rate=0.01, warmup_fraction=1) for step in range(1, 4)]
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert {result.update_applied.device for result in results} == {trainer.model.device}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_both_heads_converge_and_averaging_does_not_increase_dev_loss(tmp_path, device, precision):
    trainer, training_set, dev_set = make_training_setup(
        tmp_path, TEXTS, epochs=25, lr=0.02, keep_epochs=3, device=str(device), precision=precision
    )
    training_set.augment_config = NO_AUGMENTATION
    final_metrics = run_training_loop(trainer, training_set, dev_set, tmp_path).history[-1]
    assert final_metrics["ctc_wer"] == 0
    assert final_metrics["rnnt_wer"] == 0

    checkpoint_paths = CheckpointManager(tmp_path / "checkpoints", keep_epochs=3).list_epoch_checkpoints()
    assert [path.stem for path in checkpoint_paths] == ["epoch-25", "epoch-24", "epoch-23"]
    averaged_count = average_checkpoints(trainer.model, checkpoint_paths, dev_set)
    averaged_weights = [read_weights(path)["ctc.weight"] for path in checkpoint_paths[:averaged_count]]
    torch.testing.assert_close(trainer.model.ctc.weight.cpu(), torch.stack(averaged_weights).mean(0))
    assert dev_set.evaluate(trainer.model)["loss"] <= final_metrics["loss"] + 1e-6
    assert any((tmp_path / "tensorboard").iterdir())


@pytest.mark.slow
def test_gradient_is_independent_of_thread_count(tmp_path):
    gradients = []
    try:
        for thread_count in 1, 2:
            torch.set_num_threads(thread_count)
            trainer, training_set, _ = make_training_setup(tmp_path, TEXTS, ZIPFORMER_MODEL, batch_seconds=4)
            trainer.accumulate_gradients([training_set.make_epoch(0)[0]], warmup_fraction=1)
            gradients.append(pop_gradient(trainer))
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_gradient_accumulation_matches_sum_over_ranks(tmp_path):
    """Dropout is enabled, so this also checks that its masks depend on the batch index and not on the rank."""
    trainer, training_set, _ = make_training_setup(tmp_path, TEXTS, ZIPFORMER_MODEL)
    batches = [training_set.make_epoch(0)[index] for index in range(3)]
    trainer.accumulate_gradients(batches, warmup_fraction=1, total_batch_count=6)
    accumulated_gradient = pop_gradient(trainer)
    for rank, batch in enumerate(batches):
        trainer.distributed = DistributedContext(rank, world_size=3)
        trainer.accumulate_gradients([batch], warmup_fraction=1, total_batch_count=6)
    torch.testing.assert_close(accumulated_gradient, pop_gradient(trainer))


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"total_batch_seconds": 250}, "integer multiple"), ({"total_batch_seconds": 200, "gpus": 4}, "to 50")],
)
def test_indivisible_total_batch_seconds_is_rejected(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        TrainConfig(batch_seconds=100, **settings)


def test_zipformer_bf16_steps_give_finite_updates(tmp_path, device):
    trainer, training_set, _ = make_training_setup(
        tmp_path, TEXTS, ZIPFORMER_MODEL, device=str(device), precision="bf16"
    )
    initial_weights = clone_weights(trainer)
    for step in range(2):
        trainer.train_step([training_set.make_epoch(0)[step]], step, learning_rate=0.01, warmup_fraction=1)
    updated_weights = trainer.model.state_dict()
    assert all(weight.isfinite().all() for weight in updated_weights.values())
    first_weight_name = "encoder.front_end.convs.0.weight"
    assert not torch.equal(initial_weights[first_weight_name], updated_weights[first_weight_name])
