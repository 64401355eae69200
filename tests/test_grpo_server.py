"""Sampling on a server, against a stand-in on loopback that speaks vLLM's protocol with plain transformers and peft."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import rollouts
import torch
from peft import PeftModel
from rollouts import END, assert_same_update, trained, weights

from prefnb import ConfigError, DataError

LORA = {"use_peft": True, "lora_dropout": 0.0, "learning_rate": 3.0, "use_vllm": True, "vllm_mode": "server"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.keys.add(self.headers["Authorization"])
        status, reply = 200, {}
        if self.path == "/v1/load_lora_adapter" and server.takes_adapters:
            with torch.random.fork_rng():
                server.adapters[body["lora_name"]] = PeftModel.from_pretrained(rollouts.model(), body["lora_path"])
        elif self.path == "/v1/unload_lora_adapter":
            del server.adapters[body["lora_name"]]
        elif self.path == "/v1/completions":
            server.requests.append(body)
            draw = torch.Generator().manual_seed(body["seed"])
            reply = {"choices": [self.choice(body, draw) | {"index": n} for n in range(body["n"])][::-1]}
        else:
            status = 404
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    @torch.no_grad()
    def choice(self, body, draw):
        server, ids, logps = self.server, [], []
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            raw = server.adapters[body["model"]](torch.tensor([body["prompt"] + ids])).logits[0, -1]
            processed = raw / body["temperature"]
            if body["top_k"] > 0:
                processed = processed.masked_fill(processed < processed.topk(body["top_k"]).values[-1], -torch.inf)
            ids.append(int(processed.softmax(0).multinomial(1, generator=draw)))
            logps.append(float((processed if server.processed else raw).log_softmax(0)[ids[-1]]))
        found = {"logprobs": {"token_logprobs": logps}, "finish_reason": "stop" if ids[-1] == END else "length"}
        return found | ({"token_ids": ids} if server.sends_ids else {})

    def log_message(self, *given):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(adapters={}, requests=[], keys=set(), processed=True, takes_adapters=True, sends_ids=True)
        server.settings = {
            **LORA,
            "max_completion_length": 3,
            "vllm_server_base_url": f"http://127.0.0.1:{server.server_port}/v1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_server_samples_with_each_steps_adapter_and_the_base_never_changes(tmp_path, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    run = trained(tmp_path, temperature=0.7, max_steps=3, **server.settings)
    assert run.history["sampling/sampling_logp_difference/max"].max() < 1e-4 and run.history.grad_norm.min() > 0
    assert len({request["model"] for request in server.requests}) == 3 and server.keys == {"Bearer made-up"}
    assert not server.adapters and not list(tmp_path.glob(".serving*"))
    assert torch.equal(weights(run.model.unload()), weights(rollouts.model()))


@pytest.mark.parametrize(
    ("processed", "settings", "said"),
    [(False, {"temperature": 0.7}, "lack the temperature"), (True, {"top_k": 5}, "after top_k")],
)
def test_log_probabilities_of_another_distribution_are_not_corrected_with(tmp_path, server, processed, settings, said):
    server.processed = processed
    with pytest.raises(ConfigError, match=said):
        trained(tmp_path, **settings, **server.settings)
    trained(tmp_path, vllm_importance_sampling_correction=False, max_steps=1, **settings, **server.settings)


def test_a_small_gap_on_each_token_does_not_mask_a_long_answer(tmp_path):
    def slightly_off(prompts, trainer):
        ids = torch.randint(10, 300, (len(prompts), 103), generator=torch.Generator().manual_seed(0))
        logps = trainer.model(ids).logits[:, 2:-1].log_softmax(-1).gather(2, ids[:, 3:, None])[..., 0]
        return {"prompt_ids": ids[:, :3], "completion_ids": ids[:, 3:], "logprobs": logps - 0.012}

    def update(name, **settings):
        run = trained(tmp_path / name, options={"rollout_func": slightly_off}, max_steps=1, shuffle=False, **settings)
        return weights(run.model) - weights(rollouts.model())

    plain = update("plain")
    assert_same_update(update("default", use_vllm=True), plain * torch.tensor(0.012).exp(), 0)
    assert_same_update(
        update("clamped", use_vllm=True, vllm_importance_sampling_mode="sequence_truncate"), plain * 3, 0
    )
    assert not update("masked", use_vllm=True, vllm_importance_sampling_mode="sequence_mask").any()


@pytest.mark.parametrize(
    ("lacks", "said"), [("takes_adapters", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"), ("sends_ids", "return_token_ids")]
)
def test_a_server_that_lacks_something_is_told_what(tmp_path, server, lacks, said):
    setattr(server, lacks, False)
    with pytest.raises(DataError, match=said):
        trained(tmp_path, **server.settings)


def test_a_server_that_is_down_and_a_model_without_lora(tmp_path, server):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match="cannot be reached"):
            trained(tmp_path, vllm_server_port=silent.getsockname()[1], vllm_server_timeout=0.05, **LORA)
    with pytest.raises(ConfigError, match="LoRA adapter"):
        trained(tmp_path, **server.settings | {"use_peft": False, "lora_dropout": 0.05})
