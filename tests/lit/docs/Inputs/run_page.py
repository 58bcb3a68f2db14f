"""Runs the code of a Markdown page, in the current folder.

A block whose first line is a comment with only a file's name in it is saved as that file. In a
`console` block each line that starts with "$ " is run, and the lines below it must be in its
output, in order; "..." stands for any text. A `console gpu` block is skipped without a GPU.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//) ([\w-]+\.\w+)\n")


def run(command: str, expected: list[str]) -> None:
    print("$", command, flush=True)
    result = subprocess.run(
        command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(result.stdout, flush=True)
    if (result.returncode != 0) != any("error" in line for line in expected):
        sys.exit(f"unexpected exit status {result.returncode}")
    output = iter(result.stdout.splitlines())
    for line in filter(None, expected):
        pattern = ".*".join(map(re.escape, line.split("...")))
        if not any(re.fullmatch(pattern, actual.rstrip()) for actual in output):
            sys.exit(f"not in the output: {line}")


def main(page: Path) -> None:
    commands = 0
    for kind, text in BLOCK.findall(page.read_text()):
        if name := FILE_NAME.match(text):
            Path(name[1]).write_text(text)
        elif kind == "console gpu" and not os.path.exists("/dev/nvidiactl"):
            print("skipped, for there is no GPU:", text.splitlines()[0])
        elif kind.startswith("console"):
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, *expected = step.splitlines()
                run(command, expected)
                commands += 1
    if commands == 0:
        sys.exit(f"{page} has no commands")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
