"""`harness apply`, then `harness build`, in a clone where nothing is installed yet. It takes the flags of both."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    """Run both commands through scripts/run.sh, which sets up the virtual environment."""
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `harness build`.", allow_abbrev=False
    )
    parser.add_argument("--only", metavar="PATCH")
    parser.add_argument("--upstream", metavar="PATH_OR_URL")
    for_apply, for_build = parser.parse_known_args()

    script = str(Path(__file__).resolve().parent.parent / "scripts" / "run.sh")
    os.environ.setdefault("PYTHON", sys.executable)
    flags = [f"--{name}={value}" for name, value in vars(for_apply).items() if value is not None]
    try:
        status = subprocess.call([script, "apply", *flags])
    except KeyboardInterrupt:
        status = 130
    if status != 0:
        sys.exit(status)
    os.execv(script, [script, "build", *for_build])


if __name__ == "__main__":
    main()
