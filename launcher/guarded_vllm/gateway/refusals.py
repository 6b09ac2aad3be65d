"""The answers that the gateway gives by itself, in OpenAI's form."""

import json

from guarded_vllm.state.schemas import Fate

DRAINED = "The server is out of rotation."
NOT_READY = "The engine is starting or recovering."
ANOTHER_MODEL = "The server has changed to another model, so this answer cannot go on."


class Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str, *, fate: Fate | None = "refused") -> None:
        super().__init__(message)
        self.status = status
        self.fate = fate
        self.body = json.dumps(
            {"error": {"message": message, "type": kind, "param": None, "code": status}}
        ).encode()


def unavailable(why: str) -> Refusal:
    return Refusal(503, "ServiceUnavailableError", f"{why} Try again later.")


def no_space() -> Refusal:
    return unavailable(f"{NOT_READY} No more requests can wait for it.")


def waited_too_long() -> Refusal:
    return unavailable(f"{NOT_READY} The request has waited as long as it may.")


def too_many_deaths(count: int) -> Refusal:
    message = f"The engine died {count} times with this request in flight. Try again later."
    return Refusal(503, "ServiceUnavailableError", message, fate="lost")


def upload_stalled() -> Refusal:
    return Refusal(408, "RequestTimeoutError", "The request body stopped arriving.")


def unauthorized() -> Refusal:
    return Refusal(401, "AuthenticationError", "Unauthorized", fate=None)


def not_a_peer() -> Refusal:
    message = "Only a peer that holds this instance's node key may send that header."
    return Refusal(403, "PermissionDeniedError", message, fate=None)


def model_removed(name: str) -> Refusal:
    return Refusal(404, "NotFoundError", f"The model `{name}` does not exist.")


def too_large(limit: int) -> Refusal:
    return Refusal(413, "RequestTooLargeError", f"The request body is larger than {limit} bytes.")


def quarantined(body_hash: str) -> Refusal:
    message = (
        "The engine died twice with this request in flight, the second time with no other. "
        f"Identical requests are refused for a while (sha256 {body_hash})."
    )
    return Refusal(422, "QuarantinedRequestError", message)


def passed_on(status: int, body: bytes) -> Refusal:
    """Wrap the answer that vLLM gave to a stream whose head the client already has."""
    try:
        error = json.loads(body)["error"]
        return Refusal(status, str(error["type"]), str(error["message"]), fate=None)
    except (ValueError, LookupError, TypeError):
        return unavailable(f"After the wait, vLLM answered with status {status}.")


def unanswered() -> Refusal:
    return Refusal(
        502,
        "BadGatewayError",
        "vLLM ended the connection without an answer. The request may have taken effect.",
        fate="lost",
    )
