"""transformers must not find FLA while it imports a model that is to run on plain torch."""

import importlib.machinery
import importlib.util
import sys

from rocm_rl.engine.transformers_engine import _without_gpu_kernels


def test_a_package_that_is_already_imported_is_hidden_and_comes_back(monkeypatch):
    fla = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("fla", loader=None))
    monkeypatch.setitem(sys.modules, "fla", fla)
    with _without_gpu_kernels():
        assert importlib.util.find_spec("fla") is None
    assert sys.modules["fla"] is fla
