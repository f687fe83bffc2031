"""Rendering of report.html, a single file with its CSS, JavaScript and data inlined."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Any

from khumbu.base.files import write_text

_ASSET_DIRECTORY = Path(__file__).parent
_SCRIPT_FILE_NAMES = ("dom.js", "charts.js", "utterances.js", "page.js")
"""These files are concatenated into one JavaScript module, in dependency order."""


def _read_asset(file_name: str) -> str:
    return (_ASSET_DIRECTORY / file_name).read_text("utf-8")


def write_html_page(path: Path, content: Mapping[str, Any]) -> None:
    """Write the report page for `content`, which is embedded as JSON. NaN and infinite values become null.

    The script inserts `content` only as text, and the Content Security Policy blocks all other scripts and requests.
    """
    script = "\n".join(map(_read_asset, _SCRIPT_FILE_NAMES))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    finite_content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    content_json = json.dumps(finite_content, ensure_ascii=False, separators=(",", ":"))
    html = Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script=script,
        script_hash=script_hash,
        content=content_json.replace("<", "\\u003c"),  # An unescaped "</script" would end the element.
    )
    write_text(path, html)
