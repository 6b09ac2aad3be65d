"""What the state means to others. The loop computes these after each step, and sends those that differ."""

from dataclasses import replace

from guarded_vllm.gateway.resume.eligibility import ServerDefaults
from guarded_vllm.gateway.wire import Abilities, Access, Instructions, ServedModels, Target
from guarded_vllm.launch.arguments import Arguments
from guarded_vllm.launch.detection import described
from guarded_vllm.launch.endpoint import Endpoint, api_keys, is_headless
from guarded_vllm.launch.hooks import hooked_routes
from guarded_vllm.launch.launch import Launch
from guarded_vllm.lifecycle.state import ENDING, Phase, State
from guarded_vllm.redaction import cleaned
from guarded_vllm.state import schemas
from guarded_vllm.state.schemas import Incident, RequestCounts, Status

_FLAGS_FOR_THE_GATEWAY = ("kv-transfer-config", "weight-transfer-config")
_FLAGS_THAT_SHAPE_A_PAST = (
    "tokenizer",
    "tokenizer-revision",
    "tokenizer-mode",
    "quantization",
    "load-format",
)


def is_serving(state: State) -> bool:
    return state.phase is Phase.SERVING and state.role.is_ready


def has_a_ready_engine(state: State) -> bool:
    return is_serving(state) and not (state.is_gateway_down or _is_holding(state))


def gateway_is_open(state: State) -> bool:
    """Tell whether the gateway has said that it passes new requests to the present engine."""
    return state.gateway.engine == state.attempt.engine and state.gateway.is_open


def status(state: State) -> Status:
    setup = state.setup
    role = state.role
    record = state.record
    attempt = state.attempt
    spawned = None if state.exit_code or state.phase is Phase.ENDED else attempt.spawned
    version = setup.installation.version
    last_words = (state.last_words.text, *state.last_words.details) if state.last_words else ()
    return Status(
        setup.name,
        state=_summary(state),
        pid=state.pid,
        started_at=state.started_at,
        model=setup.model or None,
        profile=setup.profile.name,
        vllm_version=str(version) if version else None,
        address=address(state),
        attempt=spawned.attempt if spawned else None,
        vllm_pid=spawned.pid if spawned else None,
        phase=_stage(state),
        ready_at=attempt.ready_at if is_serving(state) else None,
        restarts=sum(record.restarts.values()),
        restarts_by_category=dict(record.restarts),
        last_cause=record.last_cause,
        last_incident=record.followed[-1].incident.id if record.followed else None,
        remedies=tuple(each for each in role.remedies if each.name in attempt.remedies),
        precautions=role.precautions,
        identity=role.identity,
        recovery_seconds=record.recovery_seconds,
        useless_speculation=attempt.has_useless_speculation,
        exit_code=int(state.exit_code) if state.exit_code or state.phase is Phase.ENDED else None,
        left_out=role.left_out,
        observing=setup.options.observe,
        resting=attempt.resting if spawned else None,
        requests=sum(record.requests.values(), RequestCounts()) if setup.options.gateway else None,
        gateway_down=state.is_gateway_down,
        standby=_standby(state),
        drained=state.is_drained,
        reloading=state.reload is not None,
        reload_arguments=setup.reload_arguments,
        exit_message=tuple(cleaned(line, state.secrets) for line in last_words),
        holding=_is_holding(state),
        errors=dict(record.errors),
        answers=state.answers,
        corrupted_requests=record.corrupted_requests,
        peers=dict(state.gateway.peers),
        cards=described(setup.cards_in_use.devices),
        known_faults={each.name: each.response for each in role.known_faults},
        drains=record.drains,
        reloads=dict(record.reloads),
        unready_seconds=record.unready_seconds,
        unready_since=record.unready_since,
        waiting=state.gateway.waiting,
        longest_present_wait=round(state.gateway.longest_present_wait, 1),
        quarantined=len(role.quarantined),
    )


def incidents(state: State) -> tuple[Incident, ...]:
    record = state.record
    if not state.setup.options.gateway:
        return tuple(each.incident for each in record.followed)
    accounts = {outage: counts for outage, counts in record.requests.items() if outage is not None}
    return tuple(
        replace(
            incident, requests=RequestCounts() if outage is None else accounts.get(outage, RequestCounts())
        )
        for incident, outage in record.followed
    )


def instructions(state: State) -> Instructions:
    # Until a new launch serves, the clients that wait still have the old one's keys.
    role = (state.reload and state.reload.previous) or state.role
    reason = "The server failed and is not being restarted." if state.exit_code else "The server is stopping."
    return Instructions(
        Access.of(role.setup.launch),
        _target(state),
        closed_because=reason if state.phase in ENDING else None,
        is_drained=state.is_drained,
        holds_new_requests=_holds_new_requests(state),
        is_resting=bool(state.attempt.resting),
        quarantined=frozenset(each.request.hash for each in state.role.quarantined),
        outage=state.record.outage,
        blameless_end=state.blameless_end,
        models=_served_models(state, role.setup.launch),
    )


def address(state: State) -> str:
    launch = state.setup.launch
    return "" if is_headless(launch) else str(Endpoint.of(launch))


def _summary(state: State) -> schemas.State:
    if state.exit_code:
        return "failed"
    if state.phase in ENDING:
        return "stopped" if state.phase is Phase.ENDED else "stopping"
    if is_serving(state):
        return "serving"
    return "recovering" if state.is_recovering else "starting"


def _stage(state: State) -> str:
    if state.phase is Phase.IDLE:
        return "waiting for the leader"
    return (
        state.attempt.stage
        if state.attempt.spawned and state.phase not in ENDING and not is_serving(state)
        else ""
    )


def _standby(state: State) -> schemas.StandbyCondition:
    standby = state.standby or (state.reload and state.reload.standby)
    if not standby:
        return "none"
    return "preparing" if standby.parked_after is None else "ready"


def _is_holding(state: State) -> bool:
    return is_serving(state) and (_holds_new_requests(state) or _gateway_holds_by_itself(state))


def _holds_new_requests(state: State) -> bool:
    is_in_doubt = state.phase is Phase.SERVING and state.attempt.suspicion is not None
    return is_in_doubt or state.reload_step == "finishing"


def _gateway_holds_by_itself(state: State) -> bool:
    """It searches for a killer, or cannot reach the engine. After a failure, its silence counts as that."""
    has_spoken = state.gateway.engine == state.attempt.engine
    is_expected_to = has_spoken or state.record.down_since is not None
    return state.setup.options.gateway and is_expected_to and not gateway_is_open(state)


def _target(state: State) -> Target | None:
    attempt = state.attempt
    if state.exit_code or not (attempt.spawned and attempt.ready and (model := attempt.ready.model)):
        return None
    launch = attempt.spawned.launch
    flags: Arguments = {
        "uds": launch.text("uds") or "",
        "api-key": api_keys(launch),
        **{name: launch.flags[name] for name in _FLAGS_FOR_THE_GATEWAY if name in launch.flags},
    }
    abilities = Abilities(
        ServerDefaults.of(launch, model.sampling_defaults, model.model_type),
        hooked_routes(launch) if state.role.hook == "proven" else (),
        model.context,
        launch.model_key,
        _past_fingerprint(launch, model.fingerprint, str(state.setup.installation.version)),
        state.role.identity,
    )
    how_to_speak = Launch(launch.release, launch.platform, flags=flags)
    return Target(attempt.engine, how_to_speak, model.socket_paths, abilities, state.last_crash)


def _past_fingerprint(launch: Launch, fingerprint: str | None, version: str) -> tuple[str | None, ...]:
    files = (fingerprint,) if fingerprint else (launch.text("model"), launch.text("revision"))
    return (version, *files, *map(launch.text, _FLAGS_THAT_SHAPE_A_PAST))


def _served_models(state: State, old: Launch) -> ServedModels:
    reload = state.reload
    is_changing_over = state.reload_step in ("finishing", "starting")
    new = reload.new.setup.launch if is_changing_over and reload and reload.new else old
    return ServedModels(
        old.served_names | new.served_names,
        old.served_names - new.served_names,
        state.setup.launch.model_key,
        any(each.is_on("VLLM_ENABLE_RESPONSES_API_STORE") for each in (old, new)),
        state.role.identity,
    )
