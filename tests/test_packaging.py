"""The wheel, installed outside the checkout."""

import ast
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/startup")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("redink-*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = [p for p in (ROOT / "src/redink").rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}


def test_the_installed_wheel_runs_the_quickstart(wheel, tiny_model, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    run(*PIP, "--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    # Borrow the third-party packages. Python reads no .pth file in a folder added this way, so the
    # checkout's editable install stays out of sight.
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import redink; print(redink.__file__)", cwd=tmp_path).startswith(str(home))

    short = ["steps=1", "rollout.prompts=1", "rollout.group=2", "rollout.max_tokens=8"]
    short += ["eval.data.limit=2", "eval.test.limit=2"]
    run(home / "bin/redink", "train", "quickstart", f"model={tiny_model}", "out=run", *short, cwd=tmp_path)
    assert json.loads((tmp_path / "run/summary.json").read_text())["after"]["n"] == 2
    assert 'id="answers"' in (tmp_path / "run/report.html").read_text()

    # A random model passes nothing, so it takes the reference answers to show that the sandbox runs code.
    task = {"id": "a", "prompt": "One.", "tests": ["assert f() == 1"], "solution": "def f():\n    return 1"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    graded = run(home / "bin/redink", "grade", "tasks.jsonl", "--reference", "--json", cwd=tmp_path)
    assert json.loads(graded)["status"] == "passed"


def test_everything_imported_comes_with_a_declared_dependency():
    """The test above borrows packages, so it would not miss one that only the dev extra brings."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        needs for name, needs in project["optional-dependencies"].items() if name not in ("dev", "bench")
    ]
    declared = {canonicalize_name(Requirement(need).name) for needs in extras for need in needs}
    declared.add("triton")  # a CUDA build of PyTorch brings the version that it needs
    waiting = list(project["dependencies"])
    while waiting:
        need = Requirement(waiting.pop())
        name = canonicalize_name(need.name)
        if name not in declared and (need.marker is None or need.marker.evaluate({"extra": ""})):
            declared.add(name)
            waiting += metadata.requires(name) or []

    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    third_party = imported - sys.stdlib_module_names - {"redink"}
    assert not {m for m in third_party if declared.isdisjoint(map(canonicalize_name, providers.get(m, [m])))}
