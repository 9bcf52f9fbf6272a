"""`python link_requirements.py NAME FOLDER`: link into FOLDER all that the installed NAME requires.

Extras are left out, so what runs from FOLDER shows that the declared requirements are enough.
"""

import sys
from importlib.metadata import distribution, requires
from pathlib import Path

from packaging.requirements import Requirement


def required(name: str) -> set[str]:
    seen, waiting = set(), [(name, "")]
    while waiting:
        package, extra = waiting.pop()
        for need in map(Requirement, requires(package) or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                new = {(need.name, option) for option in ("", *need.extras)} - seen
                seen |= new
                waiting += new
    return {package for package, _ in seen}


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    for package in map(distribution, required(name)):
        for entry in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            if not (link := Path(folder, entry)).exists():
                link.symlink_to(str(package.locate_file(entry)))
