"""The manual's generated page is current, its links and flags exist, and it stays short."""

import re
import runpy

import pytest

from rocm_rl.cli import main
from rocm_rl.cli.dispatch import COMMANDS
from rocm_rl.cli.flag_help import reference
from rocm_rl.config.flags import FIELDS
from tests import jobs

PAGES = sorted([*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")])
GENERATED_PAGES = ("flags.md", "faults.md")
WORD_LIMIT = 20_000


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_page_of_flags_is_current():
    script = runpy.run_path(str(jobs.ROOT / "scripts/flag_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run python scripts/flag_page.py"


def test_every_note_is_of_a_real_flag_or_command():
    assert reference()["flags"].keys() <= FIELDS.keys()
    assert reference()["commands"].keys() <= COMMANDS.keys()


@pytest.mark.parametrize(
    ("command", "words"), [("train", "a decimal comma"), ("diagnose", "collective-timeout")]
)
def test_help_shows_the_notes(command, words, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert words in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_manual_is_within_its_word_limit():
    pages = [jobs.ROOT / "README.md", *jobs.ROOT.glob("docs/*.md")]
    written = [page for page in pages if page.name not in GENERATED_PAGES]
    words = sum(len(page.read_text().split()) for page in written)
    assert words < WORD_LIMIT, "Cut repetition, or move a flag's details to cli/reference.yaml"
