"""`khumbu import-icefall`: converts an icefall checkpoint to a model directory."""

from pathlib import Path

import click

from khumbu.cli.options import PATH_TYPE


@click.command()
@click.argument("checkpoint_path", metavar="CHECKPOINT", type=PATH_TYPE)
@click.argument("model_directory", metavar="MODEL_DIR", type=PATH_TYPE)
@click.option(
    "--tokens",
    "tokenizer_path",
    metavar="BPE_MODEL",
    type=PATH_TYPE,
    required=True,
    help="The bpe.model that the checkpoint was trained with, or its directory.",
)
@click.option(
    "--chunk-frames", type=click.IntRange(1), default=16, help="A causal model's chunk size: icefall's --chunk-size."
)
@click.option(
    "--left-context-frames",
    type=click.IntRange(1),
    default=64,
    help="A causal model's left context: icefall's --left-context-frames.",
)
@click.option("--averaged", is_flag=True, help="Import the running average of the weights from an epoch-N.pt.")
def import_icefall(
    checkpoint_path: Path,
    model_directory: Path,
    tokenizer_path: Path,
    chunk_frames: int,
    left_context_frames: int,
    averaged: bool,
) -> None:
    """Convert an icefall Zipformer checkpoint (pretrained.pt or epoch-N.pt) to a model directory.

    Example: khumbu import-icefall exp/pretrained.pt my-model --tokens data/lang_bpe_500/bpe.model
    """
    from khumbu.models.importers import icefall

    metadata = icefall.import_icefall(
        checkpoint_path, model_directory, tokenizer_path, chunk_frames, left_context_frames, averaged
    )
    model_config = metadata.model
    encoder_type = "a causal" if model_config.causal else "an offline"
    dimensions = f"layers {list(model_config.zipformer.layers)} and widths {list(model_config.zipformer.dims)}"
    head_names = " and ".join(model_config.heads)
    click.echo(f"{model_directory}: {encoder_type} Zipformer with {dimensions}, for {head_names}.", err=True)
