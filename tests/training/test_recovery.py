"""Fault tolerance in training: crashes, signals, a full disk, out-of-memory errors and divergence."""

import errno
import os
import signal

import pytest
import torch
from runs import TEXTS, clone_weights, make_training_setup, pop_gradient

from khumbu.base import tensor_files
from khumbu.base.errors import Interrupted, UserError
from khumbu.training.batch_size_finder import find_max_batch_seconds
from khumbu.training.checkpoints import CheckpointManager, read_training_state
from khumbu.training.divergence import WINDOW_STEPS, DivergenceDetector
from khumbu.training.loop import run_training_loop
from khumbu.training.objective import Objective
from khumbu.training.trainer import Trainer

MODEL_WITHOUT_DROPOUT = {"light": {"dim": 24, "layers": 2, "dropout": 0}}
CTC_MODEL = {"heads": "ctc"}


@pytest.fixture(autouse=True)
def info_logging(caplog):
    caplog.set_level("INFO", "khumbu")


class SimulatedCrashError(Exception):
    pass


def install_pre_step_hook(monkeypatch, hook):
    """Call `hook(trainer, step, learning_rate)` before each `Trainer.train_step`."""
    original_train_step = Trainer.train_step

    def train_step_with_hook(trainer, batches, step, learning_rate, *arguments):
        hook(trainer, step, learning_rate)
        return original_train_step(trainer, batches, step, learning_rate, *arguments)

    monkeypatch.setattr(Trainer, "train_step", train_step_with_hook)


def assert_equal_weights(actual_trainer, expected_trainer):
    torch.testing.assert_close(clone_weights(actual_trainer), clone_weights(expected_trainer), rtol=0, atol=0)


@pytest.mark.parametrize("model_settings", [{"encoder": "light"}, {"encoder": "zipformer", "causal": True}], ids=str)
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, caplog, model_settings):
    def simulate_crash(trainer, step, learning_rate):
        if step == 7:
            raise SimulatedCrashError

    reference_setup = make_training_setup(tmp_path, TEXTS, model_settings)
    run_training_loop(*reference_setup, tmp_path / "reference")

    crashing_setup = make_training_setup(tmp_path, TEXTS, model_settings, checkpoint_minutes=1e-9)
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        install_pre_step_hook(patch, simulate_crash)
        run_training_loop(*crashing_setup, tmp_path / "crashed")
    latest_checkpoint = tmp_path / "crashed/checkpoints/epoch-0-batch-7.safetensors"
    assert len(list(latest_checkpoint.parent.iterdir())) == 2
    latest_checkpoint.write_bytes(latest_checkpoint.read_bytes()[:-100])

    resumed_setup = make_training_setup(tmp_path, TEXTS, model_settings)
    run_training_loop(*resumed_setup, tmp_path / "crashed")
    assert "truncated" in caplog.text
    assert "Resuming from epoch-0-batch-6" in caplog.text
    assert_equal_weights(resumed_setup.trainer, reference_setup.trainer)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_termination_signal_saves_checkpoint_before_stopping(tmp_path, monkeypatch, caplog, signal_number):
    def send_signal(trainer, step, learning_rate):
        if step == 3:
            os.kill(os.getpid(), signal_number)

    original_handler = signal.getsignal(signal_number)
    reference_setup = make_training_setup(tmp_path)
    run_training_loop(*reference_setup, tmp_path / "reference")

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        install_pre_step_hook(patch, send_signal)
        run_training_loop(*make_training_setup(tmp_path), tmp_path / "interrupted")
    assert "saved as epoch-0-batch-4" in caplog.text
    assert signal.getsignal(signal_number) is original_handler

    resumed_setup = make_training_setup(tmp_path)
    run_training_loop(*resumed_setup, tmp_path / "interrupted")
    assert_equal_weights(resumed_setup.trainer, reference_setup.trainer)


def test_full_disk_leaves_previous_checkpoint_intact(tmp_path, monkeypatch):
    def raise_no_space_error(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def simulate_full_disk(trainer, step, learning_rate):
        if step == 12:
            patch.setattr(tensor_files.os, "fsync", raise_no_space_error)

    expected_message = r"insufficient disk space for a checkpoint of 0\.1 MB"
    with monkeypatch.context() as patch, pytest.raises(UserError, match=expected_message):
        install_pre_step_hook(patch, simulate_full_disk)
        run_training_loop(*make_training_setup(tmp_path), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["epoch-1.safetensors"]
    assert run_training_loop(*make_training_setup(tmp_path), tmp_path).epoch == 2


def simulate_memory_limit(monkeypatch, max_frame_count, fail_in_backward=False):
    """Make batches above `max_frame_count` run out of memory, in the forward pass or during the backward pass."""
    original_compute_losses = Objective.compute_losses

    def raise_out_of_memory_error(grad=None):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def compute_losses_with_limit(objective, model, batch, *arguments):
        output = original_compute_losses(objective, model, batch, *arguments)
        if batch.padded_frame_count > max_frame_count and model.training:
            if fail_in_backward:
                output.encoder_out.register_hook(raise_out_of_memory_error)
            else:
                raise_out_of_memory_error()
        return output

    monkeypatch.setattr(Objective, "compute_losses", compute_losses_with_limit)


@pytest.mark.parametrize("fail_in_backward", [False, True])
@pytest.mark.parametrize("consistency_weight", [0, 0.2])
def test_out_of_memory_batch_is_split_and_gives_the_same_gradient(
    tmp_path, monkeypatch, device, fail_in_backward, consistency_weight
):
    loss_settings = {"consistency_weight": consistency_weight}
    trainer, training_set, _ = make_training_setup(
        tmp_path, TEXTS, MODEL_WITHOUT_DROPOUT, loss_settings, batch_seconds=8, device=str(device)
    )
    batch = max(training_set.make_epoch(0), key=lambda batch: batch.padded_frame_count)
    expected_losses = trainer.accumulate_gradients([batch], warmup_fraction=0.5)
    expected_gradient = pop_gradient(trainer)

    simulate_memory_limit(monkeypatch, batch.padded_frame_count / 3, fail_in_backward)
    actual_losses = trainer.accumulate_gradients([batch], warmup_fraction=0.5)
    torch.testing.assert_close(actual_losses, expected_losses, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(pop_gradient(trainer), expected_gradient, atol=1e-3, rtol=1e-3)
    assert trainer.max_batch_frames < batch.padded_frame_count


def test_batch_size_finder_respects_memory_limit_without_updating_weights(tmp_path, monkeypatch):
    trainer, training_set, _ = make_training_setup(tmp_path, batch_seconds=12)
    initial_weights = clone_weights(trainer)
    assert find_max_batch_seconds(trainer, training_set) == 12

    simulate_memory_limit(monkeypatch, max_frame_count=500)
    assert 3 < find_max_batch_seconds(trainer, training_set) <= 5.5
    torch.testing.assert_close(clone_weights(trainer), initial_weights, rtol=0, atol=0)
    assert not pop_gradient(trainer).any()

    simulate_memory_limit(monkeypatch, max_frame_count=50)
    with pytest.raises(UserError, match=r'"u\d+" does not fit in memory even with a batch size of 1'):
        find_max_batch_seconds(trainer, training_set)


def test_non_finite_loss_skips_step_and_logs_utterance_id(tmp_path, caplog, device):
    texts = [*TEXTS[:5], "ab!", *TEXTS[6:]]
    trainer, training_set, dev_set = make_training_setup(tmp_path, texts, device=str(device))
    initial_weights = clone_weights(trainer)
    nan_batch = next(batch for batch in training_set.make_epoch(0) if "u5" in batch.utterance_ids)
    result = trainer.train_step([nan_batch], step=0, learning_rate=0.01, warmup_fraction=1)
    assert not result.update_applied
    torch.testing.assert_close(clone_weights(trainer), initial_weights, rtol=0, atol=0)

    final_state = run_training_loop(trainer, training_set, dev_set, tmp_path)
    assert final_state.divergence_detector.rollback_count == 0
    assert caplog.text.count("was skipped: the loss of u5 was not finite") == 2


@pytest.mark.parametrize(
    ("weight_scale", "corruption_step", "expected_target"),
    [(torch.nan, 20, "the initial weights"), (300, 110, "epoch-")],
)
def test_divergence_rolls_back_and_halves_learning_rate(
    tmp_path, monkeypatch, caplog, weight_scale, corruption_step, expected_target
):
    learning_rates_by_step = {}

    def corrupt_weights_until_rollback(trainer, step, learning_rate):
        learning_rates_by_step.setdefault(step, []).append(learning_rate)
        has_rolled_back = any(len(learning_rates) > 1 for learning_rates in learning_rates_by_step.values())
        if not has_rolled_back and step >= corruption_step and step % 10 == 0:
            trainer.model.ctc.weight.data.normal_().mul_(weight_scale)

    install_pre_step_hook(monkeypatch, corrupt_weights_until_rollback)
    setup = make_training_setup(tmp_path, model=CTC_MODEL, epochs=27, keep_epochs=2)
    final_state = run_training_loop(*setup, tmp_path)
    assert f"Rolling back to {expected_target}" in caplog.text
    original_learning_rate, reduced_learning_rate = learning_rates_by_step[corruption_step]
    assert reduced_learning_rate == original_learning_rate / 2
    assert final_state.divergence_detector.rollback_count == 1
    assert len(final_state.history) == 27
    assert final_state.history[-1]["loss"] < 1
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 4


def test_training_fails_after_max_rollbacks(tmp_path, monkeypatch, caplog):
    def set_bias_to_nan(trainer, step, learning_rate):
        trainer.model.ctc.bias.data.fill_(torch.nan)

    install_pre_step_hook(monkeypatch, set_bias_to_nan)
    with pytest.raises(UserError, match="after 3 rollbacks"):
        run_training_loop(*make_training_setup(tmp_path, model=CTC_MODEL, epochs=6), tmp_path)
    assert "at 1/8 of the learning rate (attempt 3 of 3)" in caplog.text
    checkpoint_path = CheckpointManager(tmp_path / "checkpoints", keep_epochs=1).find_latest_checkpoint()
    assert read_training_state(checkpoint_path).divergence_detector.rollback_count == 3


def test_transient_loss_spike_is_not_divergence():
    detector = DivergenceDetector()
    for step in range(1, 10 * WINDOW_STEPS):
        is_spike = 3 * WINDOW_STEPS < step <= 5 * WINDOW_STEPS
        loss_sum = 900 if is_spike else 20
        detector.record_step(step, loss_sum, token_count=10, update_applied=step % 7 > 0)
        assert not detector.has_diverged


def force_blank_output(trainer, step, learning_rate):
    trainer.model.ctc.bias.data[0].fill_(50)


def test_all_blank_output_is_reported_once_after_warmup(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("khumbu.training.monitor._BLANK_CHECK_STEP", 3)
    install_pre_step_hook(monkeypatch, force_blank_output)
    run_training_loop(*make_training_setup(tmp_path, model=CTC_MODEL, epochs=2), tmp_path)
    assert caplog.text.count("emits only blanks") == 1
    assert "After 3 steps, the ctc head emits only blanks" in caplog.text


def test_all_blank_output_is_not_reported_in_a_short_run(tmp_path, monkeypatch, caplog):
    install_pre_step_hook(monkeypatch, force_blank_output)
    final_state = run_training_loop(*make_training_setup(tmp_path, model=CTC_MODEL, epochs=2), tmp_path)
    assert final_state.history[-1]["ctc_words"] == 0
    assert "emits only blanks" not in caplog.text
