"""The hub's own client, against a mirror on loopback that serves a commit's files and does not list them."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.cells import audit, load, session

pytestmark = pytest.mark.slow

MODEL, COMMIT = "maker/tiny", "c0ffee" + "0" * 34


def new_run():
    session.cache_clear()
    return audit(MODEL, input=8, output=2, requests=1)


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        name = self.path.rpartition("/")[2]
        path, body = self.server.folder / name, b""
        if name in self.server.refused:
            self.send_response(403)
        elif self.path.startswith(f"/{MODEL}/resolve/") and path.is_file():
            body = path.read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        else:
            self.send_response(404)
            if self.server.error_codes and "/resolve/" in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.refused, server.asked = Path(shutil.copytree(tiny(), tmp_path / "repo")), (), []
        server.error_codes = True  # as the hub gives with a 404, and some mirrors do not
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("form", "error_codes"), [("whole", True), ("shards", False), ("pickle", True)])
def test_a_model_is_fetched_without_a_listing_and_then_needs_no_network(tiny, mirror, form, error_codes):
    mirror.error_codes = error_codes
    if form != "whole":
        (mirror.folder / "model.safetensors").unlink()
    if form == "shards":
        load(tiny()).save_pretrained(mirror.folder, max_shard_size="100KB")
    if form == "pickle":
        torch.save(load(tiny()).state_dict(), mirror.folder / "pytorch_model.bin")
    first = new_run()
    assert first["verdict"] in ("exact", "noise"), first["finding"]
    assert f"/{MODEL}/resolve/{COMMIT}/chat_template.jinja" in mirror.asked
    mirror.asked.clear()
    assert (new_run()["verdict"], mirror.asked) == (first["verdict"], [])


@pytest.mark.parametrize("refused", ["tokenizer_config.json", "tokenizer.json", "model.safetensors"])
def test_a_fetch_that_failed_names_its_file_and_is_taken_up_by_the_next_run(mirror, refused):
    mirror.refused = [refused]
    record = new_run()
    assert record["verdict"] == "error"
    assert f"{refused} is not in the local cache, and fetching it from Hugging Face failed" in record["finding"]
    mirror.refused = []
    assert new_run()["verdict"] in ("exact", "noise")
