"""Which requests may go to a peer, decided without any process."""

import json

import pytest

from guarded_vllm.diagnosis.catalogue import Catalogue
from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.gateway.peers.offers import any_replica_can_serve
from guarded_vllm.gateway.peers.possible_killers import PossibleKillers
from guarded_vllm.gateway.peers.proofs import Proofs
from guarded_vllm.gateway.request import ClientRequest, EngineName
from guarded_vllm.gateway.wire import ServedModels
from guarded_vllm.recovery.blame import could_strike_a_peer
from guarded_vllm.recovery.evidence import FailureReport

OURS, THEIRS, THIRD = EngineName(1), EngineName(1, "peer"), EngineName(1, "third")


def request(route="/v1/completions", engines=(), **fields):
    body = json.dumps(fields).encode()
    return ClientRequest("POST", route, len(body), body, is_kept=True, hash="hash", engines=list(engines))


@pytest.mark.parametrize(
    ("route", "fields", "stores", "travels"),
    [
        ("/v1/responses", {"input": "Hi"}, False, True),
        ("/v1/responses", {"input": "Hi"}, True, False),
        ("/v1/responses", {"store": False, "previous_response_id": None}, True, True),
        ("/v1/responses", {"store": False, "previous_response_id": "resp_1"}, True, False),
        ("/v1/responses/resp_1/cancel", {}, True, False),
        ("/v1/completions", {"prompt": 'Explain "previous_response_id": 1.'}, True, True),
        ("/inference/v1/generate", {"sampling_params": {"kv_transfer_params": {}}}, False, False),
        ("/tokenize", {"prompt": "Hi"}, False, True),
        ("/v1/load_lora_adapter", {}, False, False),
        ("/sleep", {}, False, False),
    ],
)
def test_a_request_that_needs_or_changes_an_engines_state_stays(route, fields, stores, travels):
    assert any_replica_can_serve(request(route, **fields), ServedModels(stores_responses=stores)) == travels


@pytest.mark.parametrize(
    ("signature", "could_be_a_request"),
    [
        ("killed", False),
        ("off-the-bus", False),
        ("disk-full", False),
        ("shared-memory-full", False),
        ("oom-killed", True),
        ("host-out-of-memory", True),
        ("illegal-access", True),
        ("stalled", True),
    ],
)
def test_only_a_fault_that_no_request_can_cause_lets_the_cut_requests_go(signature, could_be_a_request):
    known = Catalogue().named(signature)
    cause = Diagnosis(known.category, signature, "", passing=known.passing, from_outside=known.from_outside)
    assert could_strike_a_peer(FailureReport(None, cause, 0, served_for=1)) == could_be_a_request


def test_a_body_stays_from_its_engines_end_until_that_is_known_to_be_blameless_or_it_is_answered():
    killers = PossibleKillers()
    killers.engine_ended(OURS, [request(engines=[OURS])])
    assert not killers.may_go_to(THIRD, request())
    killers.blameless.add(OURS)
    assert killers.may_go_to(THIRD, request())

    cut = request(engines=[THEIRS])
    killers.engine_ended(THEIRS, [cut])
    assert not killers.may_go_to(THIRD, request())
    answered = request()
    answered.succeeded = True
    killers.left(answered)
    assert (killers.may_go_to(THIRD, request()), killers.may_go_to(THIRD, cut)) == (True, False)


@pytest.mark.parametrize("hangs", [False, True])
def test_the_retry_of_a_client_that_timed_out_goes_to_no_other_peer_until_the_first_shows_life(hangs):
    killers = PossibleKillers()
    killers.left(request(engines=[THEIRS]))
    assert (killers.may_go_to(THEIRS, request()), killers.may_go_to(THIRD, request())) == (True, False)
    if not hangs:
        killers.engine_gave_output(THEIRS)
    killers.engine_ended(THEIRS, [])
    assert killers.may_go_to(THIRD, request()) != hangs


def test_a_killer_whose_deaths_look_like_kills_from_outside_reaches_no_third_replica_even_if_sent_again():
    killers = PossibleKillers()
    killers.blameless |= {OURS, THEIRS}
    killers.engine_ended(OURS, [request(engines=[OURS])])
    assert killers.may_go_to(THEIRS, request())
    killers.engine_ended(THEIRS, [request(engines=[THEIRS])])
    assert not killers.may_go_to(THIRD, request())


def test_a_proof_holds_only_for_its_key_its_purpose_and_its_engine():
    ours, theirs, stranger, keyless = (Proofs(key) for key in (b"key", b"key", b"other", b""))
    proof = ours.of_a_request("hash", EngineName(3, theirs.gateway))
    assert theirs.hash_proven_by(proof, 3) == "hash"
    assert [theirs.hash_proven_by(proof, 4), ours.hash_proven_by(proof, 3)] == [None, None]
    greeting = ours.greeting()
    assert [each.is_a_greeting(greeting) for each in (theirs, stranger)] == [True, False]
    assert (theirs.hash_proven_by(greeting, 3), theirs.is_a_greeting(proof)) == (None, False)
    assert not keyless.is_a_greeting(keyless.greeting())
    offer = theirs.of_an_offer(b"{}", greeting)
    assert ours.is_of_the_offer(offer, b"{}", greeting)
    assert not ours.is_of_the_offer(offer, b"{}", ours.greeting())
    assert not ours.is_of_the_offer(offer, b"[]", greeting)
