"""The real huggingface_hub client against a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading

import pyarrow
import pyarrow.parquet
import pytest

RELU = "((T([7], f16),), {})"
# huggingface_hub reads its endpoint when it is imported, so the client needs a process of its own.
CLIENT = """
import json, sys
from difftest.errors import UsageError
from difftest.sources import load
found = {}
for source in sys.argv[1:]:
    try:
        found[source] = [[case.origin, case.models] for case in load([source]).cases]
    except UsageError as error:
        found[source] = str(error)
print(json.dumps(found))
"""


def files():
    table = io.BytesIO()
    columns = {"operator name": ["aten.relu.default"], "used in model": ["TIMM/a"], "args": [RELU]}
    pyarrow.parquet.write_table(pyarrow.table(columns), table)
    log = f"Operator: aten.relu.default\ncnt: 3, {RELU}\n".encode()
    return {
        "/datasets/GPUMODE/backendbench_tests/resolve/main/operator_input_models_mapping.parquet": table.getvalue(),
        "/datasets/me/logs/resolve/v2/hf_train/b_training.txt": log,
    }


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.agents.append(self.headers["User-Agent"])
        data = self.server.files.get(self.path, b"")
        self.send_response(200 if data else 404)
        if data:
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound" if "/me/logs/" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.agents = files(), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(hub, home, *sources, **settings):
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    ours |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home), "no_proxy": "127.0.0.1"}
    output = subprocess.check_output([sys.executable, "-c", CLIENT, *sources], env=ours | settings, timeout=120)
    return list(json.loads(output).values())


def test_downloads_failures_and_the_cache(hub, tmp_path):
    address = "hf://datasets/me/logs@v2/hf_train/b_training.txt"
    bad = ["hf://datasets/me/logs/none.csv", "hf://datasets/no/such/a.csv", "hf://me/logs"]
    published, log, no_file, no_dataset, malformed = fetch(hub, tmp_path, "published", address, *bad)
    assert published[0][1] == {"TIMM/a": 1}
    assert log == [[f"{address}:2", {"HuggingFace/b": 3}]]
    assert no_file == f"cannot read {bad[0]}: the dataset me/logs has no file none.csv"
    assert "there is no dataset no/such" in no_dataset
    assert "is written hf://datasets/OWNER/NAME/FILE" in malformed
    # With telemetry on, the client would name the installed torch.
    assert hub.agents
    assert not any("torch" in agent for agent in hub.agents)

    hub.agents.clear()
    cached, missing = fetch(hub, tmp_path, "published", bad[1], HF_HUB_OFFLINE="1")
    assert cached == published
    assert "cannot be reached and the file is not cached" in missing
    assert hub.agents == []
