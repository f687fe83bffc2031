"""`khumbu export`: ONNX export for sherpa-onnx."""

from pathlib import Path

import click

import khumbu
from khumbu.cli.options import PATH_TYPE


@click.command()
@click.argument("model")
@click.argument("output_directory", metavar="DIR", type=PATH_TYPE)
@click.option("--offline", is_flag=True, help="Export a causal Zipformer as a non-streaming model.")
def export(model: str, output_directory: Path, offline: bool) -> None:
    """Export MODEL to ONNX for sherpa-onnx, in fp32 and int8. Both are verified against PyTorch's output.

    Example: khumbu export exp/default/model onnx
    """
    khumbu.export_onnx(model, output_directory, offline)
    file_names = sorted(path.name for path in output_directory.iterdir())
    click.echo(f"Verified and wrote {', '.join(file_names)} in {output_directory}.", err=True)
