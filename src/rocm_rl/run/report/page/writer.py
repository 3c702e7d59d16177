"""Write report.html, for one run or for several on the same charts."""

from pathlib import Path

import jinja2

from rocm_rl.run.report import figures
from rocm_rl.run.report.diagnosis_text import diagnosis_text
from rocm_rl.run.report.forecast_text import format_duration
from rocm_rl.run.report.page import check_text, curves
from rocm_rl.run.report.page.charts import format_number
from rocm_rl.run.report.page.run_view import RunView


def _read_runs(folders: list[Path]) -> list[RunView]:
    """Name each run after its folder. Runs whose folders have the same name get numbers."""
    names = [folder.absolute().name for folder in folders]
    runs = []
    for index, name in enumerate(names):
        is_unique = names.count(name) == 1
        runs.append(RunView(folders[index], name if is_unique else f"{index + 1}: {name}"))
    return runs


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number,
        thousands="{:,}".format,
        duration=format_duration,
        diagnosis=diagnosis_text,
    )
    environment.globals.update(figures=figures, check_text=check_text)
    return environment.get_template("page.html.jinja")


def write_page(folders: list[Path], out: Path) -> None:
    """Write one page that shows, and compares, the runs in `folders`."""
    runs = _read_runs(folders)
    serving_cards: list[curves.Card] = []
    for run in runs:
        if run.result:
            serving_cards += curves.serving_cards(run.result)
    page = _template().render(
        runs=runs,
        evaluation_cards=curves.evaluation_cards(runs),
        training_cards=curves.training_cards(runs),
        detail_cards=curves.detail_cards(runs),
        serving_cards=serving_cards,
    )
    out.write_text(page, encoding="utf-8", errors="replace")
