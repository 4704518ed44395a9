"""The manual's recipe for packed rows gives a model the loss that each document gives alone."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import tfd
from tests.support import example, write_records

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

PAGE = Path(__file__).parents[2] / "docs/guides/transformers.md"
EOS = 2


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_loss_is_that_of_each_document_alone(tmp_path, attention):
    rng = np.random.default_rng(0)
    docs = [rng.integers(0, 32, size).tolist() for size in [5, 1, 600, 40, 3, 300, 2, 17, 250, 9]]
    path = write_records(tmp_path / "a.tfrecord", [example(tokens=doc) for doc in docs])
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    # With large weights, the loss depends on what a token attends to.
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=EOS, initializer_range=0.5)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    alone = [torch.tensor([[*doc, EOS][:512]]) for doc in docs]
    with torch.no_grad():
        losses = [model(input_ids=ids, labels=ids).loss.item() for ids in alone]
    expected = pytest.approx(np.average(losses, weights=[ids.numel() - 1 for ids in alone]), rel=1e-5)

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = transformers.TrainingArguments(
        tmp_path, num_train_epochs=1, learning_rate=0, use_cpu=True, **quiet
    )
    page = {
        "model": model,
        "args": args,
        "train_ds": tfd.Dataset(path, {"tokens": tfd.VarLenFeature("int64")}),
    }
    subclass, recipe = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[:2]
    exec(subclass.partition("\nTrainer(")[0], page)
    with pytest.warns(tfd.DataWarning, match="1 of 10 documents"):
        exec(recipe, page)
    trainer, rows = page["trainer"], page["rows"]
    assert (len(rows), trainer.state.global_step) == (3, 1)
    assert trainer.state.log_history[-1]["train_loss"] == expected
    assert trainer.evaluate(rows)["eval_loss"] == expected

    batch = transformers.default_data_collator(list(rows))
    with torch.no_grad():
        assert model(**batch).loss.item() == expected
        assert model(**batch, attention_mask=torch.ones(3, 512)).loss.item() != expected
        assert model(**batch | {"labels": batch["input_ids"]}).loss.item() != expected
