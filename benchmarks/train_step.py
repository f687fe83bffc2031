"""Measure stage 5's training step, including the optimizer, in eager and compiled mode and against icefall.

Each utterance has 12.5 s and 55 tokens. The CTC and transducer heads are both trained, with a vocabulary of 500 tokens.
On a CPU the model is Zipformer-S with 100 s per batch. On a GPU it is Zipformer-M with 200, 600 and 2,000 s per batch.
If k2 is not installed, the icefall baseline uses icefall's encoder and optimizer with khumbu's heads and loss.
"""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from harness import REPOSITORY_ROOT, make_argument_parser, print_metrics
from icefall_zipformer import add_icefall_to_path, build_icefall_model, import_icefall_recipe
from measurement import get_peak_memory_gigabytes, measure_median_seconds, run_in_subprocess, synchronize_device

from khumbu.base import optional
from khumbu.base.devices import configure_compute_process, has_bf16, select_device
from khumbu.config.loader import load_config, override_settings
from khumbu.config.recipe import Config
from khumbu.losses.builtin import BuiltinEngine
from khumbu.models.model import Model
from khumbu.text.tokenizer import CharacterTokenizer
from khumbu.training.acceleration import try_compile_encoder
from khumbu.training.data.batches import Batch
from khumbu.training.objective import Objective
from khumbu.training.trainer import Trainer

FRAME_COUNT = 1250
TOKEN_COUNT = 55
VOCABULARY_SIZE = 500
LEARNING_RATE = 0.001
INITIAL_STEP = 30_000
"""Index of the first measured step, which determines the values of the regularization schedules."""
LOSS_OVERRIDES = ["loss.rnnt_topology=regular", "loss.ctc_weight=0.2"]
DEVICE = select_device()
ON_GPU = DEVICE.type == "cuda"
MODEL_PRESET = "zipformer-m" if ON_GPU else "zipformer-s"
TOKENIZER = CharacterTokenizer([str(token) for token in range(VOCABULARY_SIZE)], " ", (), 0, 2)
GPU_STEPS_PER_ROUND = 5
"""Steps between synchronizations. As in training, the host enqueues a step while the GPU runs the previous one."""
StepFunction = Callable[[Batch], Any]
StepFactory = Callable[[], StepFunction]


def make_batch(batch_seconds: int) -> Batch:
    """Return a fixed random batch of as many FRAME_COUNT-frame utterances as fit in `batch_seconds`."""
    torch.manual_seed(0)
    batch_size = batch_seconds * 100 // FRAME_COUNT
    features = 3 * torch.randn(batch_size, FRAME_COUNT, 80) - 5
    targets = torch.randint(3, VOCABULARY_SIZE, (batch_size, TOKEN_COUNT))
    feature_lengths = torch.full((batch_size,), FRAME_COUNT)
    target_lengths = torch.full((batch_size,), TOKEN_COUNT)
    batch = Batch([], [], features, feature_lengths, targets, target_lengths)
    return batch.pin_memory() if ON_GPU else batch


def make_khumbu_step(config: Config, compilation_batch: Batch | None = None) -> StepFunction:
    """Return a function that runs one khumbu training step. The encoder is compiled if `compilation_batch` is set."""
    configure_compute_process()
    trainer = Trainer.from_config(config, TOKENIZER)
    if compilation_batch and not try_compile_encoder(trainer, compilation_batch):
        raise SystemExit("Encoder compilation failed. Use --modes eager to skip the compiled step.")
    step_counter = count(INITIAL_STEP)

    def run_step(batch: Batch) -> None:
        if trainer.config.train.batch_seconds != batch.audio_seconds:
            trainer.config = override_settings(config, {"train.batch_seconds": batch.audio_seconds})
            trainer.reset_graphs()
        step = next(step_counter)
        total_batch_count = round(step * config.train.schedule_seconds / batch.audio_seconds)
        trainer.train_step([batch], step, LEARNING_RATE, warmup_fraction=1, total_batch_count=total_batch_count)

    return run_step


def make_icefall_step(config: Config, icefall_directory: Path) -> StepFunction:
    """Return a function that runs one icefall training step.

    It uses bf16 only on a GPU that supports it, because icefall fails in bf16 on a CPU.
    """
    add_icefall_to_path(icefall_directory)
    if optional.is_installed("k2"):
        import k2

        model = build_icefall_model(config.model, VOCABULARY_SIZE).to(DEVICE)
        recipe = import_icefall_recipe()
        recipe.set_batch_count(model, INITIAL_STEP)
        optimizer_class = recipe.ScaledAdam

        def compute_loss(batch: Batch) -> torch.Tensor:
            targets = k2.RaggedTensor(batch.targets.tolist()).to(DEVICE)
            features = batch.features.to(DEVICE)
            feature_lengths = batch.feature_lengths.to(DEVICE)
            simple_loss, pruned_loss, ctc_loss = model(features, feature_lengths, targets, lm_scale=0.25)[:3]
            return 0.5 * simple_loss + pruned_loss + 0.2 * ctc_loss
    else:
        from icefall_encoder import IcefallEncoder, import_without_k2

        model = Model.build(config.model, 80, VOCABULARY_SIZE)
        model.encoder = IcefallEncoder(config.model)
        model.to(DEVICE)
        model.encoder.set_schedule_step(INITIAL_STEP)
        optimizer_class = import_without_k2("optim").ScaledAdam
        objective = Objective(config.loss, BuiltinEngine(config.loss), TOKENIZER)

        def compute_loss(batch: Batch) -> torch.Tensor:
            losses = objective.compute_losses(model, batch)[0]
            return objective.compute_total_loss(losses)

    optimizer = optimizer_class(model.named_parameters(), lr=LEARNING_RATE, clipping_scale=2.0)

    def run_step(batch: Batch) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU and has_bf16(DEVICE)):
            loss = compute_loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_cpu_memory(make_step: StepFactory, batch_seconds: int) -> float:
    """Return this process's peak resident memory in GB after four training steps."""
    run_step = make_step()
    for _ in range(4):
        run_step(make_batch(batch_seconds))
    return get_peak_memory_gigabytes("cpu")


def write_kernel_profile(kernel_events: list[Any], output_path: Path) -> None:
    """Write each kernel's total GPU time, launch count and name to `output_path`, in descending order of time."""
    sorted_events = sorted(kernel_events, key=lambda event: -event.self_device_time_total)
    lines = (f"{event.self_device_time_total / 1000:8.2f} ms {event.count:6} {event.key}\n" for event in sorted_events)
    output_path.write_text("".join(lines))


def measure_gpu_step(run_step: StepFunction, batch: Batch, profile_path: Path | None) -> dict[str, float]:
    """Return the wall-clock time, peak memory, GPU busy time and kernel count of one step on `batch`.

    Memory is the amount reserved by the caching allocator, which includes the memory pool of the CUDA graphs.
    """

    def measure_seconds_per_step() -> float:
        start_time = time.perf_counter()
        for _ in range(GPU_STEPS_PER_ROUND):
            run_step(batch)
        synchronize_device("cuda")
        return (time.perf_counter() - start_time) / GPU_STEPS_PER_ROUND

    run_step(batch)  # Warm-up.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    metrics = {"wall ms": 1000 * statistics.median(measure_seconds_per_step() for _ in range(3))}
    metrics["peak GB"] = torch.cuda.max_memory_reserved() / 1e9
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run_step(batch)
        synchronize_device("cuda")
    kernel_events = [event for event in profiler.key_averages() if event.self_device_time_total]
    metrics["GPU busy ms"] = sum(event.self_device_time_total for event in kernel_events) / 1000
    metrics["kernels"] = sum(event.count for event in kernel_events)
    if profile_path:
        write_kernel_profile(kernel_events, profile_path)
    return metrics


def measure_on_gpu(
    step_factories: dict[str, StepFactory], batch_durations: list[int], profile_directory: Path | None
) -> dict[str, float]:
    """Return each implementation's start-up time, and its `measure_gpu_step` metrics per batch duration in seconds.

    Only one implementation is allocated at a time, because each needs much of the GPU's memory.
    """
    metrics = {}
    for name, make_step in step_factories.items():
        start_time = time.perf_counter()
        run_step = make_step()
        metrics[f"{name}: start-up s"] = time.perf_counter() - start_time
        for batch_seconds in batch_durations:
            profile_path = profile_directory / f"{name}-{batch_seconds}.txt" if profile_directory else None
            step_metrics = measure_gpu_step(run_step, make_batch(batch_seconds), profile_path)
            for metric_name, value in step_metrics.items():
                metrics[f"{name}, {batch_seconds} s: {metric_name}"] = value
        del run_step
        gc.collect()
    return metrics


def measure_on_cpu(
    step_factories: dict[str, StepFactory], batch_durations: list[int], include_memory: bool
) -> dict[str, float]:
    """Return each implementation's start-up time, and its throughput per batch duration in seconds.

    If `include_memory` is true, the peak memory of each is also measured in a separate process.
    """
    metrics = {}
    step_functions = {}
    for name, make_step in step_factories.items():
        start_time = time.perf_counter()
        step_functions[name] = make_step()
        metrics[f"{name}: start-up s"] = time.perf_counter() - start_time
    for batch_seconds in batch_durations:
        workloads = {name: partial(run_step, make_batch(batch_seconds)) for name, run_step in step_functions.items()}
        for name, elapsed_seconds in measure_median_seconds(workloads).items():
            label = f"{name}, {batch_seconds} s"
            metrics[f"{label}: audio seconds per second"] = batch_seconds / elapsed_seconds
            if include_memory:
                peak_gigabytes = run_in_subprocess(measure_cpu_memory, step_factories[name], batch_seconds)
                metrics[f"{label}: peak GB"] = peak_gigabytes
    return metrics


def main() -> None:
    parser = make_argument_parser(__doc__, with_icefall_option=True)
    modes = ["eager", "compiled"]
    default_durations = [200, 600, 2000] if ON_GPU else [100]
    parser.add_argument("--engine", default="builtin", choices=["builtin", "k2"], help="value of loss.engine")
    parser.add_argument("--modes", nargs="*", default=modes, choices=modes, help="khumbu execution modes to measure")
    parser.add_argument("--seconds", nargs="+", type=int, default=default_durations, help="batch durations to measure")
    parser.add_argument("--memory", action="store_true", help="on a CPU, also measure peak memory in a new process")
    parser.add_argument("--profile", type=Path, help="on a GPU, output directory for per-kernel times")
    options = parser.parse_args()
    median_batch_seconds = statistics.median_low(options.seconds)
    overrides = [
        *LOSS_OVERRIDES,
        f"loss.engine={options.engine}",
        f"model.preset={MODEL_PRESET}",
        f"train.batch_seconds={median_batch_seconds}",
    ]
    config = load_config(REPOSITORY_ROOT / "egs/librispeech/conf/mini.yaml", overrides)
    step_factories: dict[str, StepFactory] = {}
    for mode in options.modes:
        compilation_batch = make_batch(median_batch_seconds) if mode == "compiled" else None
        step_factories[mode] = partial(make_khumbu_step, config, compilation_batch)
    if options.icefall:
        step_factories["icefall"] = partial(make_icefall_step, config, options.icefall)

    metrics: dict[str, Any] = {
        "model": MODEL_PRESET,
        "engine": options.engine,
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "precision": "bf16" if has_bf16(DEVICE) else "fp32",
    }
    if ON_GPU:
        metrics |= measure_on_gpu(step_factories, options.seconds, options.profile)
    else:
        metrics |= measure_on_cpu(step_factories, options.seconds, options.memory)
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
