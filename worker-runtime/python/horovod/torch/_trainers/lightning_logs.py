"""Lets Lightning's loggers go on in the same folder after a restart, with no step missing or repeated."""

import contextlib
import csv
import functools
import math
import sys
from typing import Any

from horovod.torch._trainers.overrides import Overrides


def _is(logger: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def _make_rewrites_safe(writer: Any) -> Any:
    """For a new column, Lightning would empty the file and write it again."""
    writer._rewrite_with_new_header = functools.partial(_rewrite, writer)
    return writer


def flush(loggers: list[Any]) -> list[int | str | None]:
    """For rank 0. Gives the version of each logger that numbers its folders."""
    versions: list[int | str | None] = []
    for logger in loggers:
        if _is(logger, "CSVLogger"):
            _make_rewrites_safe(logger.experiment).save()
        elif _is(logger, "TensorBoardLogger"):
            logger.experiment.flush()
        else:
            versions.append(None)
            continue
        versions.append(logger.version)
    return versions


def reopen(loggers: list[Any], versions: list[int | str | None], step: int, is_rank_0: bool) -> None:
    """What was logged from `step` on will be logged again."""
    for logger, version in zip(loggers, versions, strict=False):
        if version is None or getattr(logger, "_experiment", True) is not None:
            continue
        logger._version = version
        if _is(logger, "TensorBoardLogger"):
            logger._kwargs.setdefault("purge_step", step)
        elif _is(logger, "CSVLogger") and is_rank_0:
            _reopen_csv(logger, step)


def _reopen_csv(logger: Any, step: int) -> None:
    module = next(kind.__module__ for kind in type(logger).__mro__ if kind.__name__ == "CSVLogger")
    stock = sys.modules[module].ExperimentWriter

    class Writer(stock):  # type: ignore[misc,valid-type]
        def _check_log_dir_exists(self) -> None:
            """Lightning's own deletes the metrics that the folder has."""

    with Overrides() as overrides:
        overrides.set(sys.modules[module], "ExperimentWriter", Writer)
        writer = logger.experiment
    _make_rewrites_safe(writer).__class__ = stock
    with contextlib.suppress(FileNotFoundError):
        writer.metrics_keys = _rewrite(writer, None, before_step=step)


def _rewrite(writer: Any, columns: list[str] | None, before_step: float = math.inf) -> list[str]:
    """A kill leaves the old file or the new one. Gives the columns, which by default stay."""
    path, files = writer.metrics_file_path, writer._fs
    with files.open(path, "r", newline="") as file:
        reader = csv.DictReader(file)
        # A kill may have cut the last row short.
        whole = (row for row in reader if None not in row.values() and row["step"])
        rows = [row for row in whole if float(row["step"]) < before_step]
        columns = columns or list(reader.fieldnames or ())
    with files.open(f"{path}.new", "w", newline="") as file:
        table = csv.DictWriter(file, columns)
        table.writeheader()
        table.writerows(rows)
    files.mv(f"{path}.new", path)
    return columns
