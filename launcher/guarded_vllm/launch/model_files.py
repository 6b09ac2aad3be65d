"""Find a model's config.json: in its folder, in the Hub's cache, or by a quick fetch."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from guarded_vllm.launch.arguments import merged
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.model import Model
from guarded_vllm.launch.weight_files import size_by_the_index, size_in
from guarded_vllm.process.spawner import output_of, own_module

HUB_TIMEOUT = 15.0
LARGEST_CONFIG = 8 << 20
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def with_models(launch: Launch, *, fetch: bool) -> Launch:
    """Read the config of the model and, with `fetch`, that of its draft. This call can block."""
    name = launch.text("hf-config-path") or launch.text("model") or ""
    model = read_model(name, launch.text("revision"), launch, fetch=fetch)
    if model.config:
        model = replace(model, config=merged(model.config, launch.keys("hf-overrides")))
    draft = launch.speculation if fetch and launch.drafts_with_a_model else {}
    return replace(
        launch,
        model=model,
        draft=read_model(str(draft.get("model") or ""), draft.get("revision"), launch, fetch=True),
    )


def is_path(name: str) -> bool:
    """Tell a path from a name on the Hub or a URL, which need not exist here."""
    return "://" not in name and (
        name.startswith(("/", "./", "../", "~")) or (name.count("/") > 1 and ".gguf" not in name)
    )


def served_model(launch: Launch) -> Model:
    """Return the launch's model as far as it is on this machine. This call can block."""
    return read_model(launch.text("model") or "", launch.text("revision"), launch, fetch=False)


def read_model(name: str, revision: str | None, launch: Launch, *, fetch: bool) -> Model:
    if not name:
        return Model(trouble="no model is named")
    if os.path.isdir(name):  # noqa: PTH112
        here = Path(name)
        size = size_in(here) or size_by_the_index(here)
        return Model(_json_object(here / "config.json"), here, None, size, f"{name} does not have it")
    if ".gguf" in name.lower() or re.search(r"GGUF:", name):
        return Model(trouble="the guard does not read GGUF")
    if not _REPOSITORY.fullmatch(name) or launch.is_on("VLLM_USE_MODELSCOPE"):
        return Model(trouble="the model is neither a folder nor on the Hugging Face Hub")
    # The library is heavy, and reads its variables once, so it gets a process with the launch's own.
    token = {"HF_TOKEN": given} if (given := launch.text("hf-token")) else {}
    command = own_module("launch.hub", name, str(revision or "main"), *(["fetch"] if fetch else []))
    with suppress(OSError, ValueError):
        found = json.loads(output_of(command, HUB_TIMEOUT, launch.environment | token))
        folder = found["folder"] and Path(found["folder"])
        config = _json_object(folder / "config.json") if folder else found["config"]
        size = found["weight_bytes"] or (size_by_the_index(folder) if folder else None)
        return Model(config, folder, Path(found["cache"]), size, found.get("trouble", ""))
    return Model(trouble="the Hub's cache could not be read")


def sampling_defaults(launch: Launch, model: Model) -> dict[str, Any]:
    """Return what the server applies where a request is silent."""
    source = launch.text("generation-config") or "auto"
    folder = {"auto": model.folder, "vllm": None}.get(source, Path(source))
    defaults = _json_object(folder / "generation_config.json") if folder else {}
    return defaults | launch.keys("override-generation-config")


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        return dict(json.loads(file.read(LARGEST_CONFIG)))
    return {}
