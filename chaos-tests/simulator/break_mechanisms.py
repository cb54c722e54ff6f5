#!/usr/bin/env python3
"""Break one mechanism of the replay core at a time, and show that the simulator notices.

Works on a temporary copy of the workspace. Exits with 1 if a break goes unnoticed.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

WORKSPACE = Path(__file__).resolve().parents[2]


class Break(NamedTuple):
    mechanism: str
    file: str
    intact: str
    broken: str


BREAKS = [
    Break(
        "the rewind",
        "history.rs",
        "self.entries.partition_point(|e| changes.first().is_none_or(|c| e.change.order < c.order))",
        "self.entries.len()",
    ),
    Break(
        "netting by replay",
        "plan.rs",
        "changes.insert(changes.partition_point(|c| c.order < change.order), change);",
        "let old = changes.pop().map_or(change.old.clone(), |first| first.old);"
        "changes.push(Change { old, ..change });",
    ),
    Break(
        "claiming no-ops",
        "claim.rs",
        "_ if !key.is_held => to_read.push(index),",
        "",
    ),
    Break(
        "fixing bases on pruning",
        "history.rs",
        "self.base = first.after;",
        "self.base = self.entries.front().and_then(|e| e.change.old.clone());",
    ),
    Break(
        "parked transactions holding the watermark",
        "memory.rs",
        "frontiers.chain(below_parked)",
        "frontiers",
    ),
]


def simulate(copy: Path, target: Path, seeds: int) -> str | None:
    """Build the copy and run it. Returns the failure, if a seed fails."""
    build = ["cargo", "build", "--quiet", "-p", "toklat-simulator"]
    built = subprocess.run(
        [*build, "--target-dir", str(target)],
        cwd=copy,
        capture_output=True,
        text=True,
        check=False,
    )
    if built.returncode != 0:
        sys.exit(f"the copy does not build:\n{built.stderr}")
    command = [str(target / "debug/toklat-simulator"), "--seeds", str(seeds)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return ":".join(run.stdout.split(":")[:2]) if run.returncode != 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="for each build")
    parser.add_argument("--target-dir", type=Path, help="keep the build here")
    arguments = parser.parse_args()
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "workspace"
        target = (arguments.target_dir or Path(folder) / "target").resolve()
        shutil.copytree(
            WORKSPACE, copy, ignore=shutil.ignore_patterns("target", ".git")
        )
        if failure := simulate(copy, target, arguments.seeds):
            sys.exit(f"with nothing broken, {failure}")
        for mechanism, file, intact, broken in BREAKS:
            path = copy / "node/converge/src" / file
            source = path.read_text()
            if source.count(intact) != 1:
                sys.exit(f"{file} must hold this once; update BREAKS:\n{intact}")
            path.write_text(source.replace(intact, broken))
            failure = simulate(copy, target, arguments.seeds)
            path.write_text(source)
            print(f"{mechanism:<42} {failure or 'UNNOTICED'}", flush=True)
            unnoticed += failure is None
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
