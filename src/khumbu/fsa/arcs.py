"""Builds k2 FSAs from arc arrays, and saves and loads them as `.npz` files, without pickle."""

from pathlib import Path

import k2
import numpy as np
import torch
from numpy.typing import ArrayLike

FINAL_LABEL = -1
"""k2's label for the arcs that enter the final state."""


def make_fsa(
    source_states: ArrayLike,
    target_states: ArrayLike,
    labels: ArrayLike,
    scores: ArrayLike = 0,
    output_labels: ArrayLike | None = None,
) -> k2.Fsa:
    """Build an FSA from `(arcs,)` arrays, with the arcs in any order. `scores` may be a scalar.

    State 0 is the start state, and the highest state is the final state.
    """
    order = np.argsort(np.asarray(source_states), kind="stable")
    # k2 stores an arc as four int32 values, of which the last is the bit pattern of its float32 score.
    score_bits = np.broadcast_to(np.asarray(scores, np.float32), order.shape).view(np.int32)
    arcs = np.column_stack([np.asarray(source_states), np.asarray(target_states), np.asarray(labels), score_bits])
    arcs = arcs.astype(np.int32)
    aux_labels = None if output_labels is None else torch.from_numpy(np.asarray(output_labels, np.int32)[order])
    return k2.Fsa(torch.from_numpy(arcs[order]), aux_labels)


def save_fsa(path: Path, fsa: k2.Fsa) -> None:
    """Save the arcs and tensor attributes of `fsa`. The row splits of a ragged attribute are saved as `NAME.starts`."""
    tensors = {"arcs": fsa.arcs.values()}
    for name, attribute in fsa.named_tensor_attr(include_scores=False):
        if isinstance(attribute, k2.RaggedTensor):
            tensors[name] = attribute.values
            tensors[f"{name}.starts"] = attribute.shape.row_splits(1)
        else:
            tensors[name] = attribute
    np.savez(path, **{name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def load_fsa(path: Path) -> k2.Fsa:
    """Load an FSA that `save_fsa` wrote, on the CPU."""
    tensors = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    fsa = k2.Fsa(tensors.pop("arcs"))
    for name, tensor in tensors.items():
        if f"{name}.starts" in tensors:
            shape = k2.ragged.create_ragged_shape2(tensors[f"{name}.starts"], None, len(tensor))
            setattr(fsa, name, k2.RaggedTensor(shape, tensor))
        elif not name.endswith(".starts"):
            setattr(fsa, name, tensor)
    return fsa
