"""The size of each adapter preset on a real model, and how far reloading and merging move its log-probs.

python benchmarks/adapters.py google/flan-t5-small [PRESET ...]
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

import prefnb

PRESETS = ["ia3", "lora", "layernorm", "bitfit", "bottleneck", "compacter", "prompt", "prefix", "intrinsic", "fish"]
ROWS = [{"prompt": "What is the capital of France?", "completion": " The capital of France is Paris."}]


def measure(name, preset, folder):
    """One row of the table. A step of SGD moves the adapter first, since a new one changes nothing."""
    step = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "bf16": False, "disable_tqdm": True}
    trainer = prefnb.SFTTrainer(name, prefnb.SFTConfig(output_dir=folder, adapter=preset, **step), ROWS)
    ids = trainer.processing_class(ROWS[0]["completion"], return_tensors="pt").input_ids

    @torch.no_grad()
    def logps(model):
        given = ids.to(model.device)
        logits = model.eval()(input_ids=given, labels=given).logits[0, -ids.shape[1] :]
        return logits.log_softmax(-1).cpu().gather(1, ids.T)

    fresh = logps(trainer.model)
    trainer.train()
    tuned = logps(trainer.model)
    trainer.save_model()
    try:
        merged = logps(prefnb.load_model(prefnb.export(folder, folder / "merged", merge=True)))
    except prefnb.ConfigError:
        merged = None

    count = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    size = (folder / "model/adapter_model.safetensors").stat().st_size
    others = [fresh, logps(prefnb.load_model(folder)), merged]
    gaps = ["" if other is None else f"{(other - tuned).abs().max():.1g}" for other in others]
    return [preset, f"{count:,}", f"{size / 1e6:.2f}", *gaps]


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    disable_progress_bar()
    print("| Preset | Parameters | File (MB) | Moved by the step | Gap, reloaded | Gap, merged |\n" + "|---" * 6 + "|")
    for preset in sys.argv[2:] or PRESETS:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join(measure(sys.argv[1], preset, Path(folder))), "|", flush=True)
