"""Measure the size of a report.html with 10,000 test utterances, and the time for Chromium to load and search it."""

import json
import re
import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import make_argument_parser, print_metrics
from playwright.sync_api import sync_playwright

from khumbu.scoring.page import write_html_page

UTTERANCE_COUNT = 10_000
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def write_enlarged_report(report_path: Path, output_path: Path) -> None:
    """Copy the report at `report_path` to `output_path`, repeating its test set to UTTERANCE_COUNT utterances."""
    embedded_json = re.findall(r'type="application/json">(.*?)</script>', report_path.read_text("utf-8"))[0]
    report_data = json.loads(embedded_json)
    _, test_set = report_data["sets"][1]
    test_set["utterances"] = list(islice(cycle(test_set["utterances"]), UTTERANCE_COUNT))
    write_html_page(output_path, report_data)


def measure_load_and_search(report_path: Path) -> float:
    """Return the seconds for Chromium to load `report_path` and show the result of a search with no matches."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_OFFLINE_FLAGS)
        page = browser.new_page(offline=True)
        start_time = time.perf_counter()
        page.goto(report_path.as_uri())
        page.get_by_label("Search").fill("no such words")
        page.get_by_text(f"0 of {UTTERANCE_COUNT:,}", exact=True).wait_for()
        return time.perf_counter() - start_time


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("report", type=Path, help="report.html of an experiment, whose test utterances are repeated")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        enlarged_path = Path(directory, "report.html")
        write_enlarged_report(options.report, enlarged_path)
        metrics = {
            "MB": enlarged_path.stat().st_size / 1e6,
            "seconds to load and search": measure_load_and_search(enlarged_path),
        }
    print_metrics(metrics, options.json)


if __name__ == "__main__":
    main()
