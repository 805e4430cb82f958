"""Renders an `Assessment` as a self-contained HTML page, and as SVG and CSV files."""

import base64
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jinja2

from mocodad.evaluation.assessment import Assessment
from mocodad.evaluation.report import plots
from mocodad.evaluation.report.misclassifications import find_false_alarms, find_misses
from mocodad.files import write_atomically


def _encode_data_url(content: str, media_type: str) -> str:
    return f"data:{media_type};charset=utf-8;base64,{base64.b64encode(content.encode()).decode()}"


@dataclass(frozen=True, eq=False)
class Report:
    """An assessment, and the display names of the evaluated files."""

    assessment: Assessment
    model_name: str
    data_name: str
    labels_name: str

    @cached_property
    def _plots_by_section(self) -> dict[str, list[plots.Plot]]:
        assessment = self.assessment
        false_alarms = find_false_alarms(assessment)
        return {
            "overview": [plots.plot_roc_curves(assessment), plots.plot_histograms(assessment)],
            "false_alarms": plots.plot_skeletons("false-alarm", assessment, false_alarms),
            "misses": plots.plot_skeletons("miss", assessment, find_misses(assessment)),
            "timelines": plots.plot_timelines(assessment),
        }

    def save_page(self, path: Path) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__name__, ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.filters["data_url"] = _encode_data_url
        page = environment.get_template("page.html").render(
            assessment=self.assessment, report=self, **self._plots_by_section
        )
        write_atomically(path, page.encode())

    def save_plots(self, directory: Path) -> None:
        """Write each plot as SVG and its data as CSV, replacing the files of an earlier run."""
        directory.mkdir(exist_ok=True)
        for path in directory.iterdir():
            if re.fullmatch(r"(timeline|false-alarm|miss)-\d+\.(svg|csv)", path.name):
                path.unlink()
        for section in self._plots_by_section.values():
            for plot in section:
                write_atomically(directory / f"{plot.name}.svg", plot.svg.encode())
                write_atomically(directory / f"{plot.name}.csv", plot.csv.encode())
