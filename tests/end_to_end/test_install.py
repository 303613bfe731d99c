"""GRMS installed by pip, outside the checkout and with no config file."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from configparser import ConfigParser
from contextlib import contextmanager
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from support.databases import find_free_port, read_table_rows
from support.example import CHECKOUT, EXAMPLE_PATH, EXAMPLE_ROWS
from support.requirements import require_dependency
from support.storage import write_bytes


def run_isolated(*arguments, check=True, env=None, **options):
    """Run a program that must not see this environment's packages."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (env or {})
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=environment, **options)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def build_package_urls(source_directory):
    """Return the URLs of a wheel and of a git repository of the checkout."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "grms_luigi", source_directory / "grms_luigi", ignore=ignore)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source_directory)
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        run_isolated("git", *arguments.split(), cwd=source_directory)
    run_isolated(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", source_directory)
    return {
        "wheel": next(Path("dist").resolve().glob("*.whl")).as_uri(),
        "git": f"git+file://localhost{source_directory}",
    }


def install_package(url, extras=""):
    run_isolated("env/bin/pip", "uninstall", "-y", "grms-luigi")
    run_isolated("env/bin/pip", "install", "--no-compile", f"grms-luigi{extras} @ {url}")


def list_imported_modules():
    for path in (CHECKOUT / "grms_luigi").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def normalize_names(distribution_names):
    return {re.sub(r"[-_.]", "-", name).lower() for name in distribution_names}


@retry(stop=stop_after_delay(120), wait=wait_fixed(0.2), reraise=True)
def fetch_page(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


@contextmanager
def run_luigid():
    port = find_free_port()
    arguments = ["--address", "127.0.0.1", "--port", str(port), "--state-path", "luigid.pickle"]
    with open("luigid.log", "w") as log, subprocess.Popen(["env/bin/luigid", *arguments], stderr=log) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            assert "Luigi Task Visualiser" in fetch_page(f"{url}/static/visualiser/index.html")
            yield url
        finally:
            process.kill()


def test_setup_declares_every_imported_library():
    setup = ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    extras = [lines for extra, lines in setup["options.extras_require"].items() if extra not in ("test", "lint")]
    requirements = "\n".join([setup["options"]["install_requires"], *extras])
    declared = normalize_names(re.findall(r"^[\w.-]+", requirements, re.M))
    providers = packages_distributions()
    modules = set(list_imported_modules()) - sys.stdlib_module_names - {"grms_luigi"}
    assert [module for module in modules if not declared & normalize_names(providers.get(module, []))] == []


@pytest.mark.parametrize("python_version", ["3.14", "3.15"])
def test_pip_install_runs_example_classic_job_and_luigid(python_version, tmp_path, bucket, postgres, monkeypatch):
    """One test for each version, because filling an environment and compiling the kernels take a minute."""
    python = shutil.which(f"python{python_version}")
    require_dependency(python, f"python{python_version} on PATH")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "compiled"))
    urls = build_package_urls(tmp_path / "source")
    run_isolated(python, "-m", "venv", "env")
    save_to_db = ["env/bin/luigi", "--module", "grms_luigi", "SaveToDB", "--purchases", EXAMPLE_PATH]

    for name, url in urls.items():
        install_package(url)
        run_isolated("env/bin/grms", "run", EXAMPLE_PATH, "--table", name, "--workdir", name)
        assert read_table_rows(table=name) == EXAMPLE_ROWS

    with run_luigid() as scheduler_url:
        run_isolated(*save_to_db, "--workers", 2, "--scheduler-url", scheduler_url)
        graph = json.loads(fetch_page(f"{scheduler_url}/api/graph"))["response"]
    assert read_table_rows() == EXAMPLE_ROWS
    assert {"UserBuyGoodsList", "DuplicateDataForResult", "SaveToDB"} <= {task["name"] for task in graph.values()}
    assert {task["status"] for task in graph.values()} == {"DONE"}

    Path("words.txt").write_text("b a b\n")
    assert sorted(run_isolated("env/bin/grms", "classic", "word-count", "words.txt").stdout.splitlines()) == [
        "a\t1",
        "b\t2",
    ]

    words = ["crème", "thé", "café", "pâté", "bûche", "gâteau", "purée", "maïs", "crêpe", "rôti"]
    Path("latin.csv").write_text("user,item\n" + "".join(f"1,{word}\n" for word in words) + "2,thé\n", "cp1252")
    read_latin = ["env/bin/grms", "run", "latin.csv", "--table", "latin"]
    if python_version == "3.15":  # chardetng-py has no build for it
        assert "encoding" in run_isolated(*read_latin, check=False).stderr
        read_latin += ["--encoding", "cp1252"]
    run_isolated(*read_latin)
    assert {item for _, item, _ in read_table_rows(table="latin")} == set(words) - {"thé"}

    # After `pip install --target` the libraries precede the standard library, and an old argparse is among them.
    [site_packages] = (tmp_path / "env").glob("lib/*/site-packages")
    assert (site_packages / "argparse.py").exists()
    environment = {"PYTHONPATH": str(site_packages)}
    run_isolated("env/bin/grms", "run", EXAMPLE_PATH, "--table", "by_grms", env=environment)
    run_isolated(*save_to_db, "--table", "by_luigi", env=environment)
    assert read_table_rows(table="by_grms") == read_table_rows(table="by_luigi") == EXAMPLE_ROWS

    s3_log = f"{bucket}/log.tsv"
    write_bytes(s3_log, EXAMPLE_PATH.read_bytes())
    assert "[s3]" in run_isolated("env/bin/grms", "run", s3_log, check=False).stderr
    assert "[postgres]" in run_isolated("env/bin/grms", "run", EXAMPLE_PATH, "--db", postgres, check=False).stderr
    for name, url in reversed(urls.items()):
        install_package(url, "[s3,postgres]")
        run_isolated("env/bin/grms", "run", s3_log, "--db", postgres, "--table", name, "--workdir", f"{name}-extras")
        assert read_table_rows(postgres, name) == EXAMPLE_ROWS
