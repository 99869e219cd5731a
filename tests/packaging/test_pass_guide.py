"""The commands of docs/passes.md, as they are written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Times differ from run to run, and so may what follows from them.
TIMES = r"The changed code is .*|[\d.]+ ULP, then .*"


def test_the_guide_gives_the_statuses_and_the_lines_that_it_shows(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    sources = "".join(path.read_text() for path in ROOT.glob("examples/power_pass/*.py"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "300"}
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs" / "passes.md").read_text())
    assert [language for language, _ in blocks].count("sh") == 4
    for language, text in blocks:
        if language == "python":
            assert text in sources
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == ("# status 1" in text), done.stdout + done.stderr
        else:
            assert all(re.sub(TIMES, "", line) in done.stdout for line in text.splitlines()), done.stdout
    assert re.search(r"times the old speedup over 4 cases \(95%", done.stdout) and ".pow(" in done.stdout
    assert len(list(tmp_path.glob("reports/first/findings/*"))) == 1
