"""Mix three RLDS datasets with different cameras and actions. Stop it, and run it again to resume.

python examples/robots.py s3://bucket/rlds state.json --steps 100
"""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path

import numpy as np

import tfd

HISTORY, CHUNK, ACTION_WIDTH = [-1, 0], range(8), 14


def bridge(steps):
    """The action is the move that the arm really made, which is unknown at the last step."""
    pose = steps["observation"]["state"][:, :6]
    moves = np.diff(pose, axis=0, append=pose[-1:])
    return {"action": np.concatenate([moves, steps["action"][:, 6:]], axis=1)}


def libero(steps):
    """The gripper goes from -1 for open and 1 for closed, to 1 for open and 0 for closed."""
    action = steps["action"]
    return {"action": np.concatenate([action[:, :6], 1 - action[:, 6:].clip(0, 1)], axis=1)}


def aloha(steps):
    """The joints' targets become relative to where they are."""
    return {"action": steps["action"][:, :14] - steps["observation"]["state"]}


# For each dataset: its weight, its transform, and its own names for the cameras that it has.
ROBOTS = {
    "bridge_dataset": (3, bridge, {"primary": "image_0"}),
    "libero_spatial_no_noops": (2, libero, {"primary": "image", "wrist": "wrist_image"}),
    "aloha_mobile": (1, aloha, {"primary": "cam_high", "wrist": "cam_left_wrist"}),
}


def drop_idle(steps):
    is_moving = np.abs(steps["action"][:, :6]).max(axis=1) > 1e-3
    return {"__keep__": is_moving & (steps["language_instruction"] != b"")}


def normalize(low, high, steps):
    """Scale each dimension's range to [-1, 1], and pad to the widest robot."""
    action = np.clip(2 * (steps["action"] - low) / (high - low + 1e-8) - 1, -1, 1)
    return {"action": np.pad(action, [(0, 0), (0, ACTION_WIDTH - len(low))])}


def rename(cameras, width, step):
    """Give the samples of all the robots the same fields, but for the cameras that some lack."""
    return {
        "image": {name: step["observation"][own] for name, own in cameras.items()},
        "goal": {"primary": step["__goal__"]["observation"][cameras["primary"]]},
        "has_wrist": "wrist" in cameras,
        "instruction": step["language_instruction"],
        "action": step["action"],
        "action_mask": step["__valid__"]["action"][:, None] & (np.arange(ACTION_WIDTH) < width),
    }


def steps_of(name, data_dir, **options):
    """Return one robot's samples, with their images still encoded."""
    _, standardize, cameras = ROBOTS[name]
    paths = [f"observation/{own}" for own in cameras.values()]
    encoded = {f"steps/{path}": tfd.SkipDecoding() for path in paths}
    episodes = tfd.TFDSDataset(name, decoders=encoded, data_dir=data_dir, **options)
    episodes = episodes.map_steps(standardize, reads=["action", "observation/state"])
    episodes = episodes.map_steps(drop_idle, reads=["action", "language_instruction"])

    actions = episodes.steps({"action": 0}).column("action")
    low, high = np.quantile(actions, [0.01, 0.99], axis=0).astype(np.float32)  # Keep them with the model.
    episodes = episodes.map_steps(partial(normalize, low, high), reads=["action"])

    offsets = dict.fromkeys(paths, HISTORY) | {"action": CHUNK, "language_instruction": 0}
    return episodes.steps(offsets, goal=paths[0]).map(partial(rename, cameras, len(low)))


def robot_mix(data_dir, **options):
    robots = [steps_of(name, data_dir, **options) for name in ROBOTS]
    mixed = tfd.mix(robots, [weight for weight, _, _ in ROBOTS.values()], source_column="robot")
    crop = tfd.image.RandomResizedCrop(224, scale=(0.8, 1), ratio=(0.9, 1.1))
    wrist = tfd.image.Resize((128, 128), missing="zeros")
    return mixed.decode_images({("image/primary", "goal/primary"): crop, "image/wrist": wrist})


def train(args):
    loader = tfd.Loader(robot_mix(args.data_dir), args.batch_size, shuffle="stream", seed=0, epochs=None)
    if args.checkpoint.exists():
        loader.load_state_dict(json.loads(args.checkpoint.read_text()))

    for batch in itertools.islice(loader, args.steps):
        # A policy would see the images, the goal and the instruction, and predict the actions.
        loss = np.square(batch["action"])[batch["action_mask"]].mean()
        pixels = batch["goal"]["primary"].mean()
        print(json.dumps({"robots": batch["robot"].tolist(), "loss": float(loss), "goal": float(pixels)}))

    if loader.rank == 0:  # Every rank has the same state. A real job saves it with the model.
        unfinished = args.checkpoint.with_suffix(".partial")
        unfinished.write_text(json.dumps(loader.state_dict()))
        os.replace(unfinished, args.checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_dir", help=f"a folder or URL with {', '.join(ROBOTS)}")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="how many batches to take in this run")
    parser.add_argument("--batch-size", type=int, default=64)
    train(parser.parse_args())
