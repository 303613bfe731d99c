"""Print the caller's Luigi config with the cluster's merged in: Luigi takes only one path."""

import configparser
import sys


def main(cluster_path: str, caller_path: str) -> None:
    merged = configparser.RawConfigParser()
    merged.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        with open(caller_path, encoding="utf-8") as caller:
            merged.read_file(caller)
    except (OSError, UnicodeError, configparser.Error) as error:
        # The error's own text can quote a line that holds a password.
        sys.exit(f"cluster: cannot read {caller_path} as a .cfg file ({type(error).__name__})")
    workdir = merged.get("grms", "workdir", fallback=None)
    merged.read(cluster_path, encoding="utf-8")
    if workdir is not None:
        merged.set("grms", "workdir", workdir)
    merged.write(sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
