"""Checks that a saved state fits the loader that is to resume from it."""

from __future__ import annotations

from collections.abc import Mapping

from tfd._order.order import Order, State
from tfd.errors import InputError

_NEWEST_VERSION = 5


def check_state(state: State, own: State, order: Order, dataset: str | None, settings: list[str]) -> None:
    """Refuse a state that is not for this data and this order, as `own` is."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise InputError(f"This is not the state of a tfd Sampler or Loader: {state!r:.200}")
    version = state["version"]
    if version not in range(1, _NEWEST_VERSION + 1):
        raise InputError(
            f"The state has version {version!r}; this tfd reads up to {_NEWEST_VERSION}. Upgrade tfd."
        )
    identity = {"weights": None, "buckets": None, "budget": None, **order.identity()}
    if None not in (saved := state.get("dataset"), dataset) and saved != dataset:
        former = getattr(dataset, "former", None)  # See `Renamed`.
        if state.get("length") != own["length"] or former is None or saved != former():
            identity["dataset"] = own["dataset"]
    compared = [name for name in identity if name in state or version != own["version"]]
    if differing := [name for name in compared if state.get(name) != identity[name]]:
        facts = "; ".join(
            f"{name} is {state.get(name)!r} there and {identity[name]!r} here" for name in differing
        )
        advice = "Use the same data and settings, or start anew."
        if {"length", "dataset"} & set(differing):
            advice += f" Check {'; and '.join(settings)}." * bool(settings) + (
                " If shards were added since, open only those that the run began with: save `ds.files` "
                "with the checkpoint, and pass that list to tfd.Dataset."
            )
        raise InputError(f"The state is for another order: {facts}. {advice}")
    if missing := [name for name in own if name not in state]:
        raise InputError(f"The state lacks {', '.join(missing)}. Pass all that state_dict returned.")
    if version not in (order.version, *order.later_versions):
        raise InputError(f"The state is damaged: {dict(state)}")
