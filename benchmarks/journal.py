"""Measurements, kept in a file as they are made, so that a crash loses only one."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Record:
    set: str
    case: str
    contender: str
    #: A change to the built-in schedule.
    schedule: str = ""
    microseconds: float | None = None
    error: float | None = None
    tflops: float | None = None
    gb_per_second: float | None = None
    #: Empty if the output was right. A record starts out as a crash, and is then replaced.
    failure: str = "the process crashed or hung"

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.set, self.case, self.contender, self.schedule

    @property
    def label(self) -> str:
        return f"{self.contender}[{self.schedule}]" if self.schedule else self.contender


class Journal:
    def __init__(self, folder: Path) -> None:
        self._records = folder / "records.jsonl"
        self._machine = folder / "machine.json"

    def add(self, record: Record) -> None:
        with self._records.open("a") as file:
            print(json.dumps(asdict(record)), file=file)

    def records(self) -> list[Record]:
        lines = self._records.read_text().splitlines() if self._records.exists() else []
        records = (Record(**json.loads(line)) for line in lines)
        return list({record.key: record for record in records}.values())

    def set_machine(self, machine: dict[str, str]) -> None:
        self._machine.write_text(json.dumps(machine))

    def machine(self) -> dict[str, str]:
        return json.loads(self._machine.read_text()) if self._machine.exists() else {}
