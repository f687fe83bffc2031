"""Resumable HTTP downloads with checksum verification, and extraction of tar archives."""

import gzip
import hashlib
import logging
import shutil
import tarfile
import time
import urllib.error
import urllib.request
import zlib
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from khumbu.base.errors import UserError
from khumbu.base.files import remove_path, replace_path
from khumbu.base.progress import open_progress_bar, track_progress

log = logging.getLogger(__name__)

MAX_DOWNLOAD_ATTEMPTS = 4
_BLOCK_BYTES = 1 << 20


def _resume_download(url: str, partial_path: Path) -> None:
    """Append the remaining bytes of `url` to `partial_path`, or restart if the server ignores the Range header."""
    downloaded_bytes = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Range": f"bytes={downloaded_bytes}-"} if downloaded_bytes else {}
    request = urllib.request.Request(url, headers=headers)
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # No bytes remain after `downloaded_bytes`.
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        downloaded_bytes = 0
    total_bytes = downloaded_bytes + int(response.headers.get("Content-Length", 0))
    mode = "ab" if downloaded_bytes else "wb"
    with response, partial_path.open(mode) as file, open_progress_bar() as report_progress:
        while block := response.read1(_BLOCK_BYTES):
            downloaded_bytes += file.write(block)
            report_progress(partial_path.stem, downloaded_bytes, total_bytes)
    if downloaded_bytes < total_bytes:
        raise HTTPException(f"the connection closed after {downloaded_bytes} of {total_bytes} bytes")


def _verify_checksum(path: Path, md5: str | None, is_gzip: bool) -> bool:
    """Return whether the file matches `md5` or, without `md5`, its gzip CRC. A file with neither checksum passes."""
    if md5:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        return digest.hexdigest() == md5.lower()
    if is_gzip:
        try:
            with gzip.open(path) as gzip_file:
                while gzip_file.read(_BLOCK_BYTES):
                    pass
        except (OSError, EOFError, zlib.error):
            return False
    return True


def download_file(url: str, path: Path, md5: str | None = None) -> None:
    """Download `url` to `path`, unless `path` exists.

    Data is written to `path` + `.part`, which is renamed after checksum verification. An interrupted transfer is
    resumed, both by the next attempt and by a later call.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + ".part")
    log.info("Downloading %s", url)
    for attempt in range(1, MAX_DOWNLOAD_ATTEMPTS + 1):
        try:
            _resume_download(url, partial_path)
            break
        except (urllib.error.URLError, HTTPException, ConnectionError, TimeoutError) as error:
            is_client_error = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if is_client_error or attempt == MAX_DOWNLOAD_ATTEMPTS:
                raise UserError(
                    f"{url}: the download failed ({getattr(error, 'reason', error)}). "
                    "Run again to resume it, or specify a local copy of the corpus with --corpus-dir."
                ) from error
            time.sleep(0.5 * attempt)
    if not _verify_checksum(partial_path, md5, is_gzip=path.suffix == ".gz"):
        partial_path.unlink()
        raise UserError(f"{url}: the download does not match its checksum, and was deleted. Run again.")
    partial_path.rename(path)


def _extract_archive(archive_path: Path, output_directory: Path) -> None:
    """Extract only regular files and hard links, and reject any path outside `output_directory`.

    The equivalent `filter` argument of tarfile requires Python 3.11.4.
    """
    with tarfile.open(archive_path) as archive:
        for member in track_progress(archive, f"Extracting {archive_path.name}"):
            member_path = PurePosixPath(member.name)
            if member_path.is_absolute() or ".." in member_path.parts:
                raise tarfile.TarError(f"{member_path} is outside the extraction directory")
            if member.isfile() or member.islnk():
                output_path = output_directory / member_path
                output_path.parent.mkdir(parents=True, exist_ok=True)
                with output_path.open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]


def download_and_extract_archive(url: str, output_directory: Path, member: str, md5: str | None = None) -> None:
    """Download a tar archive, and extract its directory that matches the glob `member` as `output_directory`.

    Nothing is done if `output_directory` exists. The archive is deleted afterwards, unless it existed before the call.
    """
    if output_directory.exists():
        return
    archive_path = output_directory.with_name(output_directory.name + ".tar.gz")
    archive_existed = archive_path.exists()
    download_file(url, archive_path, md5)
    temporary_directory = output_directory.with_name(f".{output_directory.name}.unpacking")
    remove_path(temporary_directory)
    try:
        _extract_archive(archive_path, temporary_directory)
        member_directories = [path for path in temporary_directory.glob(member) if path.is_dir()]
        if len(member_directories) != 1:
            raise UserError(f'{archive_path}: has no directory "{member}". Delete it and run again.')
        replace_path(member_directories[0], output_directory)
    except (tarfile.TarError, KeyError, EOFError, zlib.error) as error:
        raise UserError(f"{archive_path}: cannot be extracted ({error}). Delete it and run again.") from error
    finally:
        remove_path(temporary_directory)
    if not archive_existed:
        archive_path.unlink()
