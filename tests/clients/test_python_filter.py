"""A filter written in Python, built by componentize-py from wit/ alone."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

ROOT = Path(__file__).parents[2]


def test_it_uploads_and_constrains_a_request(start_server, tmp_path):
    wasm = tmp_path / "lipogram.wasm"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([ROOT / "scripts/build-python-filter", wasm], env=os.environ | {"PATH": path}, check=True)
    url = start_server()
    subprocess.run([os.environ["BULKHEAD_BIN"], "plugin", "push", wasm, "--url", url], check=True)

    def generate(letters):
        filters = [{"name": "lipogram", "params": {"letters": letters}}]
        body = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 24}, "filters": filters}
        request = Request(f"{url}/generate", json.dumps(body).encode(), {"content-type": "application/json"})
        with urlopen(request) as reply:
            return json.load(reply)["generated_text"].lower()

    assert {"a", "o"} <= set(generate(""))
    constrained = generate("ao")
    assert len(constrained) >= 24 and not {"a", "o"} & set(constrained)

    with pytest.raises(HTTPError) as refusal:
        generate("é")
    assert refusal.value.code == 422 and "`letters` must be" in json.load(refusal.value)["error"]
