"""How gateways prove to each other that they hold the node key. The key itself is never sent.

A gateway greets a peer with a fresh nonce, and the peer signs its offer together with that nonce. A request
that is handed over is signed for the one engine that made the offer. A release that changes these messages,
or the hook's notes, must change PROTOCOL, so that the two releases pass each other over.
"""

import hmac
import secrets

from guarded_vllm.cluster.key import signature
from guarded_vllm.gateway.request import EngineName

HEADER = "x-guarded-vllm-peer"
PROTOCOL = "peers-1"


class Proofs:
    """Each proof is the value of HEADER, in the form `claim signature`."""

    def __init__(self, key: bytes) -> None:
        self.gateway = secrets.token_hex(8)
        """It names this process. So a gateway knows its own address in the list."""
        self._key = key

    def greeting(self) -> str:
        return self._proof(secrets.token_hex(16), "greeting")

    def is_a_greeting(self, shown: str) -> bool:
        return self._holds(shown, "greeting")

    def of_an_offer(self, offer: bytes, greeting: str) -> str:
        return self._proof("offer", f"offer {greeting} {offer.hex()}")

    def is_of_the_offer(self, shown: str, offer: bytes, greeting: str) -> bool:
        return self._holds(shown, f"offer {greeting} {offer.hex()}")

    def of_a_request(self, body_hash: str, engine: EngineName) -> str:
        return self._proof(body_hash, f"request {engine.gateway} {engine.engine}")

    def hash_proven_by(self, shown: str, own_engine: int) -> str | None:
        """Return the hash of the client's body, or None if no peer signed this for that engine."""
        is_proven = self._holds(shown, f"request {self.gateway} {own_engine}")
        return shown.partition(" ")[0] if is_proven else None

    def _proof(self, claim: str, purpose: str) -> str:
        return f"{claim} {signature(self._key, _encoded(f'{PROTOCOL} {claim} {purpose}'))}"

    def _holds(self, shown: str, purpose: str) -> bool:
        expected = self._proof(shown.partition(" ")[0], purpose)
        return bool(self._key) and hmac.compare_digest(_encoded(shown), _encoded(expected))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
