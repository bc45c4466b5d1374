import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModel

from sweeper.core.errors import InputError
from sweeper.core.models import ModelSource
from sweeper.core.outcomes import OutOfMemory
from sweeper.models.examining import examine
from sweeper.models.loading import load_base, load_tokenizer
from tests.jobs import Bench


def edited(model, folder, **changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return ModelSource("m", str(folder))


def test_a_quantized_checkpoint_is_refused_with_advice(tiny_model, tmp_path):
    source = edited(tiny_model(), tmp_path / "m", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match=r"quantized with gptq.*original model"):
        examine(source)


def test_remote_code_runs_only_when_trusted(tiny_model, tmp_path, device):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    source = edited(tiny_model(), tmp_path / "m", model_type="own", auto_map=classes)
    (tmp_path / "m/own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match="trust_remote_code: true"):
        examine(source)
    trusted = ModelSource("m", source.location, trust_remote_code=True)
    assert not examine(trusted).fused
    assert type(load_base(trusted, "none", torch.float32, device.type)).__name__ == "Model"


def test_missing_weights_are_never_left_random(tiny_model, tmp_path):
    AutoModel.from_pretrained(tiny_model("mistral")).save_pretrained(tmp_path)
    source = ModelSource("m", str(tmp_path))
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load_base(source, "none", torch.float32, "cpu")
    with pytest.raises(InputError, match=r"tokenizer|cannot be loaded"):
        load_tokenizer(source)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()])
def test_running_out_while_quantizing_is_an_oom(tiny_model, tmp_path, device, monkeypatch, error):
    def exhausted(*_, **__):
        raise error

    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", exhausted)
    assert isinstance(Bench(device, tiny_model(), tmp_path).run(quantization="nf4"), OutOfMemory)


def test_rows_longer_than_the_model_takes_are_refused(tiny_model, tmp_path, device):
    with pytest.raises(InputError, match=r"data\.max_length to auto, or to 16"):
        Bench(device, tiny_model("gpt2", n_positions=16), tmp_path, {"max_length": 512})


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/")[2]
        status, code = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound")}.get(
            name, (name, "")
        )
        self.send_response(int(status))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_each_refusal_of_the_hub_gets_its_own_advice(tmp_path):
    script = (
        "from sweeper.models.examining import examine, InputError, ModelSource\n"
        "import time; time.sleep = lambda seconds: None\n"  # The hub's client waits and retries.
        "for name in ('a/gated', 'a/absent', 'a/403', 'a/429', 'a/503'):\n"
        "    try: examine(ModelSource(name, name))\n"
        "    except InputError as error: print(error)\n"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | env, text=True
        )
        hub.shutdown()
    gated, absent, forbidden, limited, down = output.splitlines()
    assert "permission" in forbidden and "too many requests" in limited and "is down" in down
    assert "Accept its terms" in gated
    assert "Check the spelling" in absent
