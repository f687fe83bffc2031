"""Encoder compilation and CUDA graphs, compared with eager mode."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import TEXTS, make_training_setup, pop_gradient
from support import TINY_ZIPFORMER, make_tiny_config
from torch.utils._python_dispatch import TorchDispatchMode

from khumbu.config.loader import load_config
from khumbu.models.model import Model
from khumbu.training import cuda_graphs
from khumbu.training.acceleration import measure_compilation_error, should_compile, try_compile_encoder
from khumbu.training.compilation import CompiledEncoder
from khumbu.training.cuda_graphs import compute_padded_shape
from khumbu.training.optim.optimizers import ScaledAdam

UNIFORM_WIDTH_ZIPFORMER = TINY_ZIPFORMER | {"dims": (16, 16, 16), "kernels": (5, 5, 5)}
MODEL_SETTINGS = {
    "light": {"encoder": "light"},
    "zipformer": {"encoder": "zipformer", "zipformer": UNIFORM_WIDTH_ZIPFORMER},
}
REPEATED_TEXTS = TEXTS * 3


@pytest.fixture(autouse=True)
def compiler_cleanup():
    yield
    torch._dynamo.reset()


@pytest.mark.slow
@pytest.mark.parametrize("encoder_name", MODEL_SETTINGS)
def test_each_unit_compiles_once_despite_changing_shapes_and_schedules(tmp_path, encoder_name):
    """`fullgraph` makes a graph break an error."""
    compiled_graphs = []

    def record_and_compile_graph(graph, example_inputs):
        compiled_graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    trainer, training_set, _ = make_training_setup(
        tmp_path, REPEATED_TEXTS, MODEL_SETTINGS[encoder_name], batch_seconds=7, schedule_seconds=0.002
    )
    batches = [batch for batch in training_set.make_epoch(0) if batch.utterance_count > 1]
    assert len({batch.features.shape[0] for batch in batches}) > 2
    assert try_compile_encoder(trainer, batches[0], record_and_compile_graph)
    for step, batch in enumerate(batches):
        assert trainer.train_step([batch], step, learning_rate=0.01, warmup_fraction=1).update_applied
    expected_graph_count = 2 if encoder_name == "zipformer" else 1
    assert len(compiled_graphs) == expected_graph_count
    assert measure_compilation_error(trainer, batches[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("encoder_name", MODEL_SETTINGS)
def test_compiled_gradients_match_eager_after_several_steps(tmp_path, device, encoder_name):
    """On a GPU, this replays CUDA graphs of several shapes after the weights have changed."""
    if device.type == "cpu" and encoder_name == "zipformer":
        pytest.skip("Inductor takes minutes to compile Zipformer on a CPU; the aot_eager test covers its tracing")
    trainer, training_set, _ = make_training_setup(
        tmp_path, REPEATED_TEXTS, MODEL_SETTINGS[encoder_name], batch_seconds=7, device=str(device)
    )
    batches = list(training_set.make_epoch(0))
    assert try_compile_encoder(trainer, batches[0])
    for step, batch in enumerate(batches * 2):
        assert trainer.train_step([batch], step, learning_rate=0.01, warmup_fraction=1).update_applied
    trainer.accumulate_gradients(batches[:1], warmup_fraction=1)
    expected_gradient = pop_gradient(trainer)
    trainer.accumulate_gradients(batches[1:], warmup_fraction=1)
    pop_gradient(trainer)
    trainer.accumulate_gradients(batches[:1], warmup_fraction=1)
    assert (pop_gradient(trainer) - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    assert measure_compilation_error(trainer, batches[1]) < 0.01


@pytest.mark.parametrize("frozen_modules", [(), ("encoder.front_end",)])
def test_graphed_encoder_matches_eager_gradient_of_padded_batch(tmp_path, monkeypatch, frozen_modules):
    """The mock recorder replays a graph by calling the captured function again, so no GPU is required."""
    mock_recorder = SimpleNamespace(warm_up=lambda function: None, capture=lambda function: function)
    monkeypatch.setattr(cuda_graphs, "GraphRecorder", lambda: mock_recorder)
    trainer, training_set, _ = make_training_setup(
        tmp_path, TEXTS, MODEL_SETTINGS["zipformer"], batch_seconds=4, freeze=frozen_modules
    )
    batches = [training_set.make_epoch(0)[index] for index in (0, 1, 0)]
    frame_capacity = 600
    mock_compiled_encoder = partial(trainer.model.encoder)
    mock_compiled_encoder.encoder = trainer.model.encoder

    trainer.encoder_forward = cuda_graphs.GraphedEncoder(
        mock_compiled_encoder, trainer.optimizer.flat_parameters, trainer.reducer, frame_capacity
    )
    actual_losses = trainer.accumulate_gradients(batches, warmup_fraction=1)
    actual_gradient = pop_gradient(trainer)

    trainer.encoder_forward = partial(cuda_graphs.encode_padded, trainer.model.encoder, frame_capacity)
    expected_losses = trainer.accumulate_gradients(batches, warmup_fraction=1)
    expected_gradient = pop_gradient(trainer)
    torch.testing.assert_close(actual_losses, expected_losses, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-4)


def raise_compiler_error(graph, example_inputs):
    raise RuntimeError("no C++ compiler")


def miscompile_graph(graph, example_inputs):
    return lambda *inputs: [2 * output + 1 for output in graph(*inputs)]


@pytest.mark.parametrize(
    ("backend", "expected_cause"), [(raise_compiler_error, "no C++ compiler"), (miscompile_graph, "relative error")]
)
def test_failed_compilation_is_logged_and_falls_back_to_eager(tmp_path, caplog, backend, expected_cause):
    trainer, training_set, _ = make_training_setup(tmp_path)
    batch = training_set.make_epoch(0)[0]
    trainer.accumulate_gradients([batch], warmup_fraction=1)
    expected_gradient = pop_gradient(trainer)
    assert not try_compile_encoder(trainer, batch, backend)
    assert "eager mode" in caplog.text
    assert expected_cause in caplog.text
    trainer.accumulate_gradients([batch], warmup_fraction=1)
    assert torch.equal(pop_gradient(trainer), expected_gradient)


def test_cpu_compilation_is_opt_in_and_excludes_causal_encoders(tmp_path):
    def make_trainer(model_settings, **train_overrides):
        return make_training_setup(tmp_path, TEXTS[:2], model_settings, **train_overrides).trainer

    zipformer_settings = MODEL_SETTINGS["zipformer"]
    assert not should_compile(make_trainer(zipformer_settings))
    assert should_compile(make_trainer(zipformer_settings, compile="always"))
    assert not should_compile(make_trainer(zipformer_settings | {"causal": True}, compile="always"))


def test_compiled_call_restores_eager_forward_methods():
    encoder = Model.build(make_tiny_config(), 80, 10).encoder
    CompiledEncoder(encoder, "eager")(torch.randn(2, 50, 80), torch.tensor([50, 40]))
    assert not any("forward" in vars(module) for module in encoder.modules())


@pytest.mark.parametrize("encoder_name", MODEL_SETTINGS)
def test_padded_shape_count_and_padding_overhead_are_bounded(encoder_name):
    encoder = Model.build(make_tiny_config(**MODEL_SETTINGS[encoder_name]), 80, 10).encoder
    frame_capacity = 60_000
    padded_shapes = {
        compute_padded_shape(encoder, frame_capacity // frame_count, frame_count, frame_capacity)
        for frame_count in range(100, 3500, 7)
    }
    assert len(padded_shapes) <= 70

    @given(st.integers(200, 3500), st.integers(1, 400))
    def check_padding(frame_count, batch_size):
        padded_batch_size, padded_frame_count = compute_padded_shape(encoder, batch_size, frame_count, frame_capacity)
        assert padded_batch_size >= batch_size
        assert padded_frame_count >= frame_count
        if batch_size * frame_count <= frame_capacity:
            assert padded_batch_size * padded_frame_count <= 1.14 * frame_capacity

    check_padding()


class OperationCounter(TorchDispatchMode):
    operation_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operation_count += 1
        return function(*args, **(kwargs or {}))


def test_zipformer_m_optimizer_step_dispatches_at_most_200_operations(tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("model: {preset: zipformer-m}")
    config = load_config(config_path)
    with torch.device("meta"):
        model = Model.build(config.model, 80, 500)
    optimizer = ScaledAdam(model, config.train)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    with OperationCounter() as counter:
        optimizer.step(0, learning_rate=0.01)
    assert 0 < counter.operation_count <= 200
