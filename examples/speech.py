"""Fine-tune a speech recognizer on tar shards of audio and "txt" files. Stop it, and run it again to resume.

python examples/speech.py "s3://bucket/train-{000..099}.tar" run.pt --model facebook/wav2vec2-base-960h

Without --model it trains a tiny one from random weights. Needs torch, transformers and tfd's audio extra.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tfd

AUDIO, RATE = "flac;wav;mp3;opus", 16_000
LETTERS = "_ 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # The first is CTC's blank.


def load_model(name: str | None) -> tuple[Any, Callable[[str], list[int]]]:
    """Return a CTC model, and the function that turns a text into its labels."""
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForCTC.from_pretrained(name, ctc_zero_infinity=True), tokenizer.encode
    config = transformers.Wav2Vec2Config(
        vocab_size=len(LETTERS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=[16] * 7,
        ctc_zero_infinity=True,
    )
    return transformers.Wav2Vec2ForCTC(config), lambda text: [
        LETTERS.index(c) for c in text if c in LETTERS[1:]
    ]


def train(args: argparse.Namespace) -> None:
    ds = tfd.Dataset(args.shards)
    seconds = ds.column(AUDIO, header="duration", default=0)  # 0 for a file that cannot be read.
    usable = (seconds >= 0.5) & (seconds <= args.batch_seconds)
    speech = ds.select(usable).decode_audio({AUDIO: tfd.audio.Decode(RATE)})
    loader = tfd.Loader(speech, tfd.Budget(seconds[usable], args.batch_seconds), shuffle="stream", seed=0)

    transformers.set_seed(0)
    model, labels_of = load_model(args.model)
    optimizer, step = torch.optim.AdamW(model.train().parameters(), lr=args.learning_rate), 0
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    while step < args.steps:
        for batch in loader:  # The rest of an epoch.
            transformers.set_seed(step)  # So that dropout and masking resume too.
            audio, mask = map(torch.from_numpy, batch["flac"].to_padded(mask=True))
            texts = [
                torch.tensor(labels_of(text.decode().upper()), dtype=torch.long) for text in batch["txt"]
            ]
            labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
            loss = model(audio, attention_mask=mask.long(), labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            print(json.dumps({"step": step, "loss": loss.item(), "shape": audio.shape}), flush=True)

            if step % args.save_every == 0 or step == args.steps:
                # One file and one rename, so that the model and the place in the data belong together.
                partial = args.checkpoint.with_suffix(".partial")
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()} | {"step": step}, partial
                )
                os.replace(partial, args.checkpoint)
            if step == args.steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shards", help="a folder, pattern or URL")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--model", help="a pretrained CTC model with upper-case letters: its name or folder")
    parser.add_argument("--steps", type=int, default=1000, help="stop after this step")
    parser.add_argument("--batch-seconds", type=float, default=60, help="with the padding")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    train(parser.parse_args())
