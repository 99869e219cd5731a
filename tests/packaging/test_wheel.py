import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_complete_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "reports", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source],
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    folders = {"difftest": "difftest", "backends": "difftest_backends", "traces": "difftest_traces"}
    assert {name.split("/")[0] for name in packed if ".dist-info" not in name} == set(folders.values())
    for folder, package in folders.items():
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert {f"{package}/{path}" for path in files} <= packed
    shutil.rmtree(source)

    # The new environment borrows this one's libraries. A plain path does not load the hook of an editable install.
    home = tmp_path / "environment"
    venv.create(home)
    python = home / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", "--no-index", wheel], check=True
    )
    (next(home.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    command = [
        home / "bin" / "difftest",
        "run",
        "--backends",
        "eager",
        "--op",
        "silu",
        "--limit",
        "2",
        "--device",
        "cpu",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("reports/*/index.html"))) == 1
