"""What a gateway offers its peers, and which requests an offer suits. This is pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from guarded_vllm.gateway import routes
from guarded_vllm.gateway.kv_blocks import KEY
from guarded_vllm.gateway.request import ClientRequest, EngineName
from guarded_vllm.gateway.wire import Abilities, ServedModels
from guarded_vllm.launch.endpoint import RESPONSES

Models = Mapping[str, str]
"""Each name that clients can ask for has its adapter's path, or "" for the model itself."""

# Inside a JSON string the quotes are escaped, so this never matches a client's text.
_NAMES_AN_ENGINES_STATE = re.compile(rb'"(previous_response_id|%b)"\s*+:\s*+(?!null)' % KEY.encode())


@dataclass(frozen=True)
class Offer:
    gateway: str
    engine: int = 0
    """It is 0 while no engine lives."""
    is_ready: bool = False
    blameless_end: int = 0
    models: Models = field(default_factory=dict)
    abilities: Abilities = field(default_factory=Abilities)

    @property
    def engine_name(self) -> EngineName:
        return EngineName(self.engine, self.gateway)


def models_in(listing: object) -> Models:
    """Read an answer of /v1/models."""
    cards = listing.get("data") if isinstance(listing, dict) else None
    return {
        str(each.get("id")): str(each.get("root")) if each.get("parent") else ""
        for each in (cards if isinstance(cards, list) else ())
        if isinstance(each, dict)
    }


def has_the_same_model(offer: Offer, own: Models, launch: ServedModels) -> bool:
    shares_a_name = any(offer.models.get(name) == path == "" for name, path in own.items())
    return shares_a_name or offer.abilities.model_key == launch.model_key


def any_replica_can_serve(request: ClientRequest, launch: ServedModels) -> bool:
    if not request.is_kept:
        return False
    if request.method == "GET":
        return request.route in routes.CONSTANT
    if not (request.is_inference or routes.TEXT_WORK.fullmatch(request.route)):
        return False
    # Its client would look for it here.
    is_stored = (
        request.route == RESPONSES and launch.stores_responses and request.fields().get("store") is not False
    )
    return not (is_stored or _NAMES_AN_ENGINES_STATE.search(request.body))


def suits(offer: Offer, request: ClientRequest, own: Models) -> bool:
    return _has_its_model(offer, request, own) and _can_take_its_past(offer.abilities, request)


def _has_its_model(offer: Offer, request: ClientRequest, own: Models) -> bool:
    if request.method == "GET" or request.model == "":
        return True
    if request.model is None:  # It may name any of ours.
        return own.items() <= offer.models.items()
    path = offer.models.get(request.model)
    return path is not None and path == own.get(request.model, path)


def _can_take_its_past(engine: Abilities, request: ClientRequest) -> bool:
    if not (past := request.past):
        return True
    is_hooked = request.route in engine.hooked_routes
    return engine.past_fingerprint == past.made_by.past_fingerprint and (is_hooked or not past.needs_the_hook)
