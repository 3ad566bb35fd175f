"""The file in which an eval's tries are kept as they end, so that an interrupted one can go on."""

import json
import os
from decimal import Decimal
from pathlib import Path
from typing import Any

from counterfoil.core.errors import Conflict, InvalidInput
from counterfoil.evals.report import Trial


class Journal:
    def __init__(self, report: Path, conditions: dict[str, Any], *, resume: bool) -> None:
        """Open the progress file of `report`. Earlier tries count only if they had the same `conditions`."""
        self.file = report.with_name(f"{report.name}.partial")
        lines = self._read()
        if lines[1:] and not resume:
            raise Conflict(
                f"An eval was left unfinished. Go on with --resume, or delete {self.file}.", code="unfinished"
            )
        if lines[1:] and lines[0] != conditions:
            raise Conflict(
                f"{self.file} is of another graph, policy, set of evaluators or kind of effects. Delete it.",
                code="changed",
            )
        try:
            self.trials = [Trial.model_validate(it) for it in lines[1:] if "case" in it]
            self.spent: float = sum(it["cost"] for it in lines[1:])
        except (ValueError, TypeError, KeyError):
            raise InvalidInput(f"{self.file} cannot be read. Delete it.") from None
        if lines[1:]:  # Not written anew, which a kill could cut short.
            os.truncate(self.file, self.file.read_bytes().rindex(b"\n") + 1)
        else:
            self.file.write_text(f"{json.dumps(conditions)}\n")

    def _read(self) -> list[Any]:
        try:  # What follows the last line break was cut short.
            return [json.loads(line) for line in self.file.read_bytes().split(b"\n")[:-1]]
        except FileNotFoundError:
            return []
        except (OSError, ValueError):
            raise InvalidInput(f"{self.file} cannot be read. Delete it.") from None

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._append(trial.model_dump())

    def add_cost(self, cost: Decimal) -> None:
        self._append({"cost": float(cost)})

    def _append(self, line: dict[str, Any]) -> None:
        with self.file.open("a") as file:
            file.write(f"{json.dumps(line)}\n")
