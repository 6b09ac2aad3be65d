"""What admission.py asks for, and the dispatcher carries out."""

from dataclasses import dataclass

from guarded_vllm.gateway.refusals import Refusal
from guarded_vllm.gateway.request import ClientRequest, EngineName


@dataclass(frozen=True)
class Admit:
    request: ClientRequest


@dataclass(frozen=True)
class HandOver:
    request: ClientRequest
    peer: EngineName


@dataclass(frozen=True)
class Refuse:
    request: ClientRequest
    refusal: Refusal


@dataclass(frozen=True)
class Interrupt:
    """Cancel and requeue this request, if it can be resumed or sent again."""

    request: ClientRequest


@dataclass(frozen=True)
class SendTrial:
    """Send a request of the gateway's own, to see that the engine works."""


@dataclass(frozen=True)
class NameSuspect:
    """Tell the guard which suspect has the engine to itself."""

    request: ClientRequest | None
    manner: str = ""
    """It was at an earlier death of this manner."""


@dataclass(frozen=True)
class ReportPassed:
    """Tell the guard that every suspect of the last death, which had this manner, has been answered."""

    manner: str


Turn = Admit | HandOver | Refuse
"""Each of these ends a request's wait."""
Order = Turn | Interrupt | SendTrial | NameSuspect | ReportPassed
