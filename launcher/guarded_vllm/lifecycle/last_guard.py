"""What follows from the last status that an earlier guard of this instance stored."""

from dataclasses import replace

from guarded_vllm.diagnosis.diagnosis import GUARD_DIED, Diagnosis
from guarded_vllm.lifecycle.record import id_after, incident_id
from guarded_vllm.lifecycle.state import State, Transition
from guarded_vllm.redaction import MASK
from guarded_vllm.reporting import wording
from guarded_vllm.reporting.wording import Message
from guarded_vllm.state.schemas import Incident, Status


def noticed(state: State, last: Status | None, now: float) -> Transition:
    """Say which arguments of its reloads are gone, and open an incident if it died."""
    if not last:
        return state.doing()
    # A masked key cannot be compared, and an old one must not come back in silence.
    forgotten = [
        each for each in last.reload_arguments if MASK in each or each not in state.setup.arguments_as_typed
    ]
    said = [wording.reloads_forgotten(forgotten)] if forgotten else []
    if not last.lacks_an_end:
        return state.doing(*said)
    incident = incident_of_a_dead_guard(last, now, "A new guard has cleared what it left.")
    failure = Message("failure", f"The last guard has died: {wording.named(incident.cause)}")
    return state.doing(failure, *said, record=state.record.opening(incident, is_restarting=False))


def incident_of_a_dead_guard(last: Status, now: float, decision: str) -> Incident:
    """The guard could not write this itself, so its time is that of the finding."""
    cause = Diagnosis(
        "unexplained",
        GUARD_DIED,
        "The guard ended without a stop. It was killed, or its machine or container went down.",
        "Look for the OOM killer in the kernel's log (sudo dmesg), and for a reboot in the journal.",
        f"The last status of the guard with the pid {last.pid} says {last.state!r}.",
        from_outside=True,
    )
    if last.state == "stopping":
        cause = replace(
            cause,
            explanation="The guard was killed while it was stopping.",
            advice="Raise the stop timeout of systemd, Docker or Kubernetes above vLLM's --shutdown-timeout.",
        )
    # Its last incident may have come within this second.
    own_id = id_after(last.last_incident or "", incident_id(now))
    return Incident(own_id, last.name, now, cause, decision, hardware=last.cards)
