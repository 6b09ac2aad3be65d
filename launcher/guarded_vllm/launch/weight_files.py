"""Tell which files of a checkpoint hold the weights that vLLM loads, and take their size and fingerprint."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

SAMPLES = 256
SAMPLE_BYTES = 1024
_DESCRIBING = re.compile(
    r"config\.json|(tokenizer|vocab|merges|chat_template|special_tokens|added_tokens|tekken).*"
)
_SHARD = re.compile(r"-of-(\d+)\.")
# A checkpoint may hold its weights in several formats. vLLM takes the first of these that it finds.
_FORMATS = (r"(?!consolidated)[^/]+\.safetensors", r"[^/]+\.safetensors", r"pytorch_model[^/]*\.bin")


def weight_files(names: Iterable[str]) -> list[str]:
    """Return nothing where some shards are missing."""
    everything = list(names)
    by_format = ([name for name in everything if re.fullmatch(pattern, name)] for pattern in _FORMATS)
    files = next(filter(None, by_format), [])
    expected = max((int(found[1]) for name in files if (found := _SHARD.search(name))), default=0)
    return files if len(files) >= expected else []


def size_in(folder: Path) -> int | None:
    with suppress(OSError):
        names = weight_files(file.name for file in folder.iterdir())
        return sum((folder / name).stat().st_size for name in names) or None
    return None


def size_by_the_index(folder: Path) -> int | None:
    """Some checkpoints state a wrong size here, so this comes last."""
    with suppress(OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return int(
            json.loads((folder / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"]
        )
    return None


def fingerprint(folder: Path) -> str | None:
    """Hash a model's config, its tokenizer and samples of its weights. Return None where it has no weights.

    On another machine, the same path can hold other files.
    """
    digest = hashlib.sha256()
    with suppress(OSError):
        names = sorted(file.name for file in folder.iterdir() if file.is_file())
        for name in filter(_DESCRIBING.fullmatch, names):
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        shards = weight_files(names)
        for name in shards:
            size = (folder / name).stat().st_size
            count = max(SAMPLES // len(shards), 2)
            with (folder / name).open("rb") as file:
                for number in range(count):
                    file.seek(size * number // count)
                    digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest() if shards else None
    return None
