"""`khumbu data`: commands that import, validate, download and export corpora."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from khumbu.cli.options import PATH_TYPE, json_option
from khumbu.cli.sources import corpus_options, parse_read_options, print_data_report

layout_argument = click.argument("layout", type=click.Choice(["an4", "librispeech", "noise"]))
corpus_directory_argument = click.argument("corpus_directory", metavar="CORPUS", type=PATH_TYPE)
output_directory_argument = click.argument("output_directory", metavar="DIR", type=PATH_TYPE)
parts_argument = click.argument("parts", nargs=-1)
sources_argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PATH_TYPE)


@click.group()
def data() -> None:
    """Import, validate, download and export corpora. A recipe's local/data.sh calls these commands.

    Example: khumbu data check recordings
    """


@data.command("import")
@sources_argument
@output_directory_argument
@corpus_options
@click.option(
    "--parts",
    "manifest_per_split",
    is_flag=True,
    help="Write cuts_SPLIT.jsonl.gz for each split, and leave data validation to stage 1.",
)
def import_sources(
    sources: tuple[Path, ...], output_directory: Path, manifest_per_split: bool, **option_values: Any
) -> None:
    """Write the Lhotse manifest DIR/cuts.jsonl.gz and the data validation report.

    \b
    Each SOURCE is one of:
      a table of audio and text (CSV, TSV, a spreadsheet or JSON Lines), or a Common Voice directory
      a directory of audio files with matching .txt, .lab, .srt, .vtt or .TextGrid files
      a Kaldi data directory, or Lhotse manifests

    Example: khumbu data import clips.csv corpus --columns text=sentence
    """
    from khumbu.corpus.importer import import_corpus, write_split_manifests
    from khumbu.corpus.readers.detection import read_sources
    from khumbu.jobs.inputs import record_inputs

    if not manifest_per_split:
        import_corpus(sources, output_directory, parse_read_options(option_values), print_data_report)
        manifest_path = output_directory / "cuts.jsonl.gz"
        report_path = output_directory / "report.txt"
        click.echo(f"Wrote {manifest_path}, and the report {report_path}.", err=True)
        return
    with record_inputs(output_directory) as recorder:
        read_options = replace(
            parse_read_options(option_values),
            record_dependency=recorder.record_file,
            record_target=recorder.record_target,
        )
        read_rows = partial(read_sources, sources)
        write_split_manifests(read_rows, sources, output_directory, read_options, audio_directory=Path("data/audio"))


@data.command("check")
@sources_argument
@corpus_options
@json_option
def validate_sources(sources: tuple[Path, ...], as_json: bool, **option_values: Any) -> None:
    """Validate a corpus, and print its statistics and problems. Fails if more than 5% of a set would be excluded.

    Example: khumbu data check recordings/
    """
    from khumbu.corpus.importer import import_corpus

    with TemporaryDirectory() as temporary_name:
        temporary_directory = Path(temporary_name)
        report_path = temporary_directory / ("report.json" if as_json else "report.txt")

        def print_report_file(_report: dict[str, Any]) -> None:
            click.echo(report_path.read_text("utf-8"), nl=False)

        read_options = parse_read_options(option_values)
        import_corpus(sources, temporary_directory, read_options, print_report_file, is_output_persistent=False)


@data.command("export-kaldi")
@click.argument("manifest_path", metavar="MANIFEST", type=PATH_TYPE)
@output_directory_argument
@click.option(
    "--any-format", is_flag=True, help="Reference mono files without converting them. Kaldi reads only 16-bit WAV."
)
def export_kaldi_directory(manifest_path: Path, output_directory: Path, any_format: bool) -> None:
    """Write the cuts of MANIFEST as a Kaldi data directory.

    MANIFEST is a Lhotse manifest, or an output directory of `khumbu data import`.

    Example: khumbu data export-kaldi data/manifests/cuts_train.jsonl.gz kaldi/train
    """
    from khumbu.corpus.cuts import read_cuts
    from khumbu.corpus.kaldi_export import write_kaldi_directory

    if manifest_path.is_dir():
        manifest_path = manifest_path / "cuts.jsonl.gz"
    write_kaldi_directory(read_cuts(manifest_path), output_directory, any_format)


@data.command("download")
@click.argument("url")
@click.argument("target_path", metavar="TARGET", type=PATH_TYPE)
@click.option("--md5", help="The expected MD5 checksum. Without it, a .gz file is verified with its gzip CRC.")
@click.option(
    "--unpack",
    "member_glob",
    metavar="DIR",
    help="Treat URL as a tar archive, and extract its directory DIR (a glob) as TARGET.",
)
def download_url(url: str, target_path: Path, md5: str | None, member_glob: str | None) -> None:
    """Download URL to TARGET, unless TARGET exists. An interrupted download is resumed.

    Example: khumbu data download https://www.openslr.org/resources/11/4-gram.arpa.gz download/4-gram.arpa.gz
    """
    from khumbu.corpus.datasets.download import download_and_extract_archive, download_file

    if member_glob:
        download_and_extract_archive(url, target_path, member_glob, md5)
    else:
        download_file(url, target_path, md5)


@data.command("synthesize")
@output_directory_argument
@click.option("--train", default=1560, type=click.IntRange(1), help="The number of training utterances.")
@click.option("--dev", default=120, type=click.IntRange(1), help="The number of dev utterances.")
@click.option("--test", default=160, type=click.IntRange(1), help="The number of test utterances.")
def write_synthetic_corpus(output_directory: Path, **utterance_counts: int) -> None:
    """Write a corpus of synthetic speech to DIR, in LibriSpeech's layout.

    Example: khumbu data synthesize download --train 500
    """
    from khumbu.corpus.datasets import synthetic

    # The order of the keyword arguments depends on the command line, so restore the order of the splits.
    ordered_counts = {split: utterance_counts[split] for split in synthetic.VOICES_BY_SPLIT}
    synthetic.synthesize_corpus(output_directory, ordered_counts)


@data.command("find")
@layout_argument
@corpus_directory_argument
@parts_argument
def check_parts_exist(layout: str, corpus_directory: Path, parts: tuple[str, ...]) -> None:
    """Check that the directory CORPUS contains each of PARTS.

    Example: khumbu data find librispeech /corpora/LibriSpeech dev-clean test-clean
    """
    from khumbu.corpus.datasets.layouts import list_clips

    for part in parts:
        list_clips(layout, corpus_directory, part)


@data.command("prepare")
@layout_argument
@corpus_directory_argument
@output_directory_argument
@parts_argument
def prepare_manifests(layout: str, corpus_directory: Path, output_directory: Path, parts: tuple[str, ...]) -> None:
    """Write the Lhotse manifest DIR/cuts_PART.jsonl.gz for each of PARTS.

    Example: khumbu data prepare an4 /corpora/an4 manifests train test
    """
    from khumbu.corpus.clips import ReadOptions, SourceRows
    from khumbu.corpus.datasets.layouts import list_clips
    from khumbu.corpus.importer import write_split_manifests

    def read_part(part: str, _read_options: ReadOptions) -> SourceRows:
        return iter(list_clips(layout, corpus_directory, part))

    for part in parts:
        read_rows = partial(read_part, part)
        read_options = ReadOptions(keep_empty=True)
        write_split_manifests(
            read_rows, [corpus_directory], output_directory, read_options, audio_directory=output_directory
        )
