"""Measure the time and peak memory of the forward and backward passes of the pruned RNN-T and CTC losses.

A batch has 16 utterances of 310 frames and 55 tokens, with 500 BPE tokens, joiner dimension 512 and prune range 5.
The baselines are k2 and fast_rnnt, if installed, called as in icefall. The weights are random, so almost no node in the
prune range has an occupancy low enough to be skipped in the backward pass.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import make_argument_parser, print_metrics
from measurement import measure_median_seconds, measure_memory_increase, run_in_subprocess, synchronize_device
from torch import Tensor

from khumbu.base import optional
from khumbu.base.devices import configure_compute_process, has_bf16, select_device
from khumbu.config.recipe import LossConfig
from khumbu.losses.pruned import compute_pruned_transducer_loss
from khumbu.training.engine_selection import select_loss_engine

BATCH_SIZE = 16
FRAME_COUNT = 310
TOKEN_COUNT = 55
VOCABULARY_SIZE = 500
JOINER_DIM = 512
PRUNE_RANGE = 5
BLANK_ID = 0
DEVICE = select_device()


def _make_random_inputs(batch_size: int, dim: int) -> tuple[Tensor, Tensor]:
    """Return random tensors of shapes (batch_size, FRAME_COUNT, dim) and (batch_size, TOKEN_COUNT + 1, dim)."""
    encoder_out = torch.randn(batch_size, FRAME_COUNT, dim, device=DEVICE).requires_grad_()
    decoder_out = torch.randn(batch_size, TOKEN_COUNT + 1, dim, device=DEVICE).requires_grad_()
    return encoder_out, decoder_out


class LossBenchmark:
    """A fixed random batch and joiner output layer. Each method runs one loss forward and backward on them."""

    def __init__(self, batch_size: int = BATCH_SIZE) -> None:
        torch.manual_seed(0)
        self.output_layer = torch.nn.Linear(JOINER_DIM, VOCABULARY_SIZE, device=DEVICE)
        self.am_logits, self.lm_logits = _make_random_inputs(batch_size, VOCABULARY_SIZE)
        self.encoder_out, self.decoder_out = _make_random_inputs(batch_size, JOINER_DIM)
        self.targets = torch.randint(1, VOCABULARY_SIZE, (batch_size, TOKEN_COUNT), device=DEVICE)
        self.input_lengths = torch.full((batch_size,), FRAME_COUNT, device=DEVICE)
        self.target_lengths = torch.full((batch_size,), TOKEN_COUNT, device=DEVICE)

    def run_khumbu_rnnt(self, engine_name: str, use_bf16: bool = False) -> None:
        """Run khumbu's pruned RNN-T loss, including the joiner, with `loss.engine` set to `engine_name`."""
        config = LossConfig.model_validate({"engine": engine_name, "rnnt_topology": "regular"})
        engine = select_loss_engine(config, DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_bf16):
            simple_loss, pruned_loss = compute_pruned_transducer_loss(
                engine,
                (self.am_logits, self.lm_logits),
                (self.encoder_out, self.decoder_out),
                self.output_layer,
                self.targets,
                self.input_lengths,
                self.target_lengths,
                PRUNE_RANGE,
            )
        (simple_loss.total + pruned_loss.total).backward()
        synchronize_device(DEVICE.type)

    def run_baseline_rnnt(self, package_name: str) -> None:
        """Run the pruned RNN-T loss of `package_name`, "k2" or "fast_rnnt", including the joiner."""
        package: Any = importlib.import_module(package_name)
        start_indices = torch.zeros_like(self.target_lengths)
        boundary = torch.stack([start_indices, start_indices, self.target_lengths, self.input_lengths], 1)
        simple_loss, occupancies = package.rnnt_loss_smoothed(
            lm=self.lm_logits,
            am=self.am_logits,
            symbols=self.targets,
            termination_symbol=BLANK_ID,
            lm_only_scale=0.25,
            am_only_scale=0.0,
            boundary=boundary,
            reduction="sum",
            return_grad=True,
        )
        ranges = package.get_rnnt_prune_ranges(*occupancies, boundary, PRUNE_RANGE)
        am_pruned, lm_pruned = package.do_rnnt_pruning(self.encoder_out, self.decoder_out, ranges)
        logits = self.output_layer(torch.tanh(am_pruned + lm_pruned))
        pruned_loss = package.rnnt_loss_pruned(logits, self.targets, ranges, BLANK_ID, boundary, reduction="sum")
        (simple_loss + pruned_loss).backward()
        synchronize_device(DEVICE.type)

    def run_khumbu_ctc(self, engine_name: str) -> None:
        """Run khumbu's CTC loss, including the log-softmax, with `loss.engine` set to `engine_name`."""
        engine = select_loss_engine(LossConfig.model_validate({"engine": engine_name}), DEVICE)
        losses = engine.ctc_loss(self.am_logits.log_softmax(-1), self.targets, self.input_lengths, self.target_lengths)
        losses.sum().backward()
        synchronize_device(DEVICE.type)


def measure_loss_memory(workload: Callable[[LossBenchmark], None]) -> float:
    """Return the peak memory that `workload` adds for a full batch, in GB."""
    workload(LossBenchmark(batch_size=1))  # Warm-up, so that imports and kernel loading are not counted.
    return measure_memory_increase(partial(workload, LossBenchmark()), DEVICE.type)


def main() -> None:
    options = make_argument_parser(__doc__).parse_args()
    configure_compute_process()
    baseline_packages = [name for name in ("k2", "fast_rnnt") if not optional.get_unavailable_reason(name, DEVICE.type)]
    run_builtin_rnnt = partial(LossBenchmark.run_khumbu_rnnt, engine_name="builtin")
    workloads = {"pruned RNN-T with joiner, builtin, fp32": run_builtin_rnnt}
    if has_bf16(DEVICE):
        workloads["pruned RNN-T with joiner, builtin, bf16"] = partial(run_builtin_rnnt, use_bf16=True)
    for package_name in baseline_packages:
        workload = partial(LossBenchmark.run_baseline_rnnt, package_name=package_name)
        workloads[f"pruned RNN-T with joiner, {package_name} alone, fp32"] = workload
    metrics = {}
    for name, workload in workloads.items():
        metrics[f"{name}: peak MB"] = 1000 * run_in_subprocess(measure_loss_memory, workload)

    # The remaining workloads are only timed.
    if "k2" in baseline_packages:
        run_k2_engine_rnnt = partial(LossBenchmark.run_khumbu_rnnt, engine_name="k2")
        workloads["pruned RNN-T with joiner, k2 engine, fp32"] = run_k2_engine_rnnt
        workloads["CTC, k2 engine"] = partial(LossBenchmark.run_khumbu_ctc, engine_name="k2")
    workloads["CTC, builtin"] = partial(LossBenchmark.run_khumbu_ctc, engine_name="builtin")
    benchmark = LossBenchmark()
    bound_workloads = {name: partial(workload, benchmark) for name, workload in workloads.items()}
    for name, elapsed_seconds in measure_median_seconds(bound_workloads, round_count=9).items():
        metrics[f"{name}: ms"] = 1000 * elapsed_seconds
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
