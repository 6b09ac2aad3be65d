"""The key with which a follower signs its reports, and peers prove themselves to each other."""

import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path

from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options, config_folder

KEY_VARIABLE = "GUARDED_VLLM_NODE_KEY"
SIGNATURE_HEADER = "X-Guarded-Vllm-Signature"


def key_file() -> Path:
    return config_folder() / "node-key"


def node_key() -> bytes:
    """Return the key, which is empty where there is none. This call can block."""
    with suppress(OSError):
        return os.fsencode(os.environ.get(KEY_VARIABLE, "")).strip() or key_file().read_bytes().strip()
    return b""


def leaders_key() -> bytes:
    """Make a key if there is none. Nodes that share a home folder then need no set-up."""
    if not node_key():
        with suppress(OSError):
            key_file().parent.mkdir(parents=True, exist_ok=True)
            key_file().touch(mode=0o600, exist_ok=False)
            key_file().write_text(secrets.token_hex(32) + "\n")
    return node_key()


def require_a_key_for_peers(options: Options) -> None:
    if options.gateway_peer and not node_key():
        raise GuardError(
            f"--gateway-peer needs a node key. Make one with `openssl rand -hex 32`, and give it to every "
            f"replica in {KEY_VARIABLE} or in {key_file()}."
        )


def signature(key: bytes, body: bytes) -> str:
    return hmac.new(key, body, "sha256").hexdigest()
