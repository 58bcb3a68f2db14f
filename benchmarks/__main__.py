"""Times Treadle beside its peers, checks every output, and writes JSON, tables and a chart."""

import argparse
import multiprocessing
import pkgutil
import sys
import tempfile
from pathlib import Path

from benchmarks import sets
from benchmarks.journal import Journal
from benchmarks.report import progress_line, write_report


def _parse_arguments() -> argparse.Namespace:
    names = [module.name for module in pkgutil.iter_modules(sets.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", metavar="SET", help=f"any of {', '.join(names)} (default: all)")
    add("--cases", default="", metavar="REGEX", help="only the cases whose SET/NAME matches")
    add("--peers", type=lambda text: text.split(","), help="such as cudnn,fa2,flex,read; or none")
    add("--target", help="such as sm_80 (default: the GPU's own)")
    add("--schedule", action="append", default=[], help="also time this schedule; may be repeated")
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add("--pause", type=float, default=0.3, help="seconds before each timing (default: 0.3)")
    add("--rounds", type=int, default=3, help="timings, of which the best counts (default: 3)")
    add("--timeout", type=float, default=15, help="seconds until a kernel counts as hung")
    add("--restarts", type=int, default=2, help="how many crashes or hangs to carry on after")
    add("--no-chart", dest="chart", action="store_false", help="for machines without Matplotlib")
    add("--dry-run", action="store_true", help="run tiny cases on the CPU to check the benchmark")
    settings = parser.parse_args()
    if settings.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in settings.sets:
        if name not in names:
            parser.error(f"there is no set {name}; the sets are {', '.join(names)}")
    settings.sets = settings.sets or names
    return settings


def _measure(settings: argparse.Namespace, journal: Journal) -> None:
    # Imported in the child alone, so that each restart gets CUDA afresh.
    from benchmarks.measure import measure

    measure(settings, journal)


def main() -> int:
    settings = _parse_arguments()
    settings.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder))
        for _ in range(1 + settings.restarts):
            before = len(journal.records())
            child = multiprocessing.get_context("fork").Process(
                target=_measure, args=(settings, journal)
            )
            child.start()
            child.join()
            if child.exitcode == 0 or len(journal.records()) == before:
                break
        records, machine = journal.records(), journal.machine()
    if not records:
        sys.exit("nothing was measured")
    print("\n" + write_report(records, machine, settings.out, settings.chart))
    failed = [record for record in records if record.failure]
    for record in failed:
        print("FAILED", progress_line(record))
    return int(bool(failed or child.exitcode))


if __name__ == "__main__":
    sys.exit(main())
