"""Uploads, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from jobs import make, rows, save_tiny
from transformers import AutoModelForCausalLM

import prefnb

TOKEN = "hf_" + "t" * 34


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *details):
        pass

    def reply(self, body, status=200):
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def do_GET(self):
        listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
        self.reply(listed if "/tree/" in self.path else {"id": "me/sky", "sha": "0" * 40})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append((self.path, self.headers["Authorization"], body))
        if self.path.endswith("/repos/create"):
            return self.reply({"url": f"{hub.url}/me/sky"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if "/commit/" not in self.path:
            return self.reply({})
        if hub.refusals:
            hub.refusals -= 1
            return self.reply({"error": "no room"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        hub.commits += 1
        self.reply({"commitUrl": f"{hub.url}/me/sky/commit/{'1' * 40}", "commitOid": "1" * 40})


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files, server.requests, server.commits, server.refusals = {}, [], 0, 0
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_nothing_is_uploaded_unless_asked_for(hub, tmp_path):
    trainer = make("SFT", tiny_model_in(tmp_path), tmp_path / "run", hub_model_id="me/sky", hub_token=TOKEN)
    trainer.train()
    trainer.save_model()
    assert hub.requests == []
    trainer.push_to_hub()
    assert hub.commits == 1


def tiny_model_in(folder):
    return save_tiny(folder / "base")


@pytest.mark.parametrize(("strategy", "commits"), [("end", 1), ("every_save", 3)])
def test_the_model_and_its_card_go_up_without_rows_paths_or_the_token(hub, tmp_path, strategy, commits):
    hub.files |= {"adapter_config.json": b"{}", "notes.md": b"mine"}
    settings = {"hub_model_id": "me/sky", "hub_token": TOKEN, "hub_private_repo": True, "hub_strategy": strategy}
    settings |= {"save_steps": 2, "sample_generations": 1}
    trainer = make("DPO", tiny_model_in(tmp_path), tmp_path / "run", push_to_hub=True, **settings)
    trainer.train()
    trainer.save_model(trainer.args.output_dir)
    assert hub.commits == commits and b"private" in hub.requests[0][2] and hub.requests[0][1] == f"Bearer {TOKEN}"
    assert {"README.md", "notes.md"} <= hub.files.keys() and "adapter_config.json" not in hub.files
    on_disk = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*hub.files.values(), *on_disk])
    assert not any(words in content for content in hub.files.values() for words in (b"Row 1:", bytes(tmp_path)))
    (tmp_path / "pulled").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "pulled" / name).write_bytes(content)
    pulled = AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")
    torch.testing.assert_close(pulled.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)


def test_a_failed_upload_does_not_end_the_run(hub, tmp_path, caplog):
    hub.refusals = 1
    trainer = make("SFT", tiny_model_in(tmp_path), tmp_path / "run", push_to_hub=True, hub_token=TOKEN, save_steps=2)
    assert trainer.train().global_step == 4 and hub.commits == 1
    assert "step 2 could not be uploaded" in caplog.text


def test_hub_settings_that_are_assigned_after_training_act(hub, tmp_path):
    args = prefnb.SFTConfig(tmp_path / "run", max_steps=1, push_to_hub=True, hub_strategy="end", hub_token=TOKEN)
    trainer = prefnb.SFTTrainer(tiny_model_in(tmp_path), args, rows("SFT", 2))
    trainer.train()
    args.push_to_hub, args.hub_model_id, trainer.args.hub_private_repo = False, "me/secret", True
    hub.requests.clear()
    trainer.save_model()
    assert hub.requests == []
    trainer.push_to_hub()
    assert b"secret" in hub.requests[0][2] and b"private" in hub.requests[0][2]
