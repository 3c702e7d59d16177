# The tools are those of .venv (bash scripts/setup.sh), so the hooks download nothing.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, language: system, entry: .venv/bin/ruff check --fix, types: [python]}
      - {id: ruff-format, name: ruff format, language: system, entry: .venv/bin/ruff format, types: [python]}
      - {id: shellcheck, name: shellcheck, language: system, entry: .venv/bin/shellcheck -x, types: [shell]}
