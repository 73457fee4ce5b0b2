"""Watches the script's imports."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# These take seconds to import, and do nothing then that a later process would have to do again.
HEAVY_PACKAGES = frozenset(
    [
        *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "sympy", "matplotlib", "tensorboard"),
        *("torch", "torchvision", "torchaudio", "torchmetrics"),
        *("lightning", "lightning_fabric", "pytorch_lightning"),
        *("huggingface_hub", "transformers", "accelerate", "peft", "datasets", "trl", "timm"),
    ]
)


class ImportWatcher:
    """A finder that finds nothing itself."""

    def __init__(self) -> None:
        self.first_environment = dict(os.environ)
        self.first_folder = os.path.realpath(".")
        # For each heavy package in the order of import, the variables that had been changed by then.
        self.changed_variables: dict[str, dict[str, str]] = {}
        self._callbacks: dict[str, Callable[[ModuleType], None]] = {}

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def after(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._callbacks[name] = callback

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in HEAVY_PACKAGES:
            # An earlier search may only have asked whether it is installed.
            self.changed_variables.pop(name, None)
            self.changed_variables[name] = dict(os.environ.items() - self.first_environment.items())
        if name not in self._callbacks:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._callbacks[name](module)

            loader.exec_module = execute_and_call_back
        return spec


watcher = ImportWatcher()
