"""One rank's random generators, as JSON can hold them."""

import base64
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def capture(device: torch.device, generators: Mapping[str, torch.Generator]) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, key, *rest = np.random.get_state()
    state = {
        "python": [version, _text(np.array(words, "<u4")), gauss],
        "numpy": [kind, _text(np.asarray(key, "<u4")), *rest],
        "torch": _text(torch.get_rng_state().numpy()),
        "generators": {name: _text(generator.get_state().numpy()) for name, generator in generators.items()},
    }
    return state | ({"cuda": _text(torch.cuda.get_rng_state(device).numpy())} if device.type == "cuda" else {})


def restore(state: Mapping[str, Any], device: torch.device, generators: Mapping[str, torch.Generator]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(_array(words, "<u4").tolist()), gauss))
    kind, key, *rest = state["numpy"]
    np.random.set_state((kind, _array(key, "<u4"), *rest))
    torch.set_rng_state(_bytes(state["torch"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_bytes(state["cuda"]), device)
    for name in generators.keys() & state["generators"].keys():
        generators[name].set_state(_bytes(state["generators"][name]))


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).copy()


def _bytes(text: str) -> torch.Tensor:
    return torch.from_numpy(_array(text, "u1"))
