import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_vllm.diagnosis.run import FatalStep
from guarded_vllm.gateway.admission import Admission
from guarded_vllm.gateway.orders import Admit, Interrupt, NameSuspect, Refuse, ReportPassed, SendTrial
from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.wire import Crash
from guarded_vllm.launch.options import Options

CRASH = Crash("crash")


def asking(admission, text, now=0):
    request = ClientRequest(
        "POST", "/v1/completions", len(text), text.encode(), is_kept=True, hash=text, id=text
    )
    admission.arrived(request)
    return request, admission.ask(request, now)


def after_a_death(texts, crash=CRASH, **options):
    admission = Admission(Options(**options))
    admission.engine_came_up(None, 0)
    requests = [asking(admission, text)[0] for text in texts]
    admission.engine_died(0)
    assert [admission.ask(each, 0) for each in requests] == [None] * len(texts)
    admission.engine_came_up(crash, 0)
    return admission, requests


def after_a_trial(admission, now):
    assert admission.advance(now) == [SendTrial()]
    admission.search.trial_ended(worked=True)
    return admission.advance(now)


def test_waiting_requests_are_released_in_order_at_the_set_rate():
    admission = Admission(Options(gateway_release_rate=10))
    requests = [asking(admission, text)[0] for text in "abc"]
    assert admission.advance(1) == []
    admission.engine_came_up(None, 0)
    released = [admission.advance(now) for now in (2, 2.05, 2.11, 2.22)]
    assert released == [[Admit(requests[0])], [], [Admit(requests[1])], [Admit(requests[2])]]
    assert admission.wake_at == math.inf


def test_the_time_that_a_request_may_wait_counts_across_engines():
    admission = Admission(Options(gateway_hold_seconds=10, gateway_isolation_seconds=0))
    request, _ = asking(admission, "a")
    admission.engine_came_up(None, 0)
    assert admission.advance(6) == [Admit(request)]
    admission.engine_died(0)
    admission.ask(request, 100)
    assert (admission.advance(100), admission.wake_at) == ([], 104)
    assert admission.advance(104)[0].refusal.status == 503


def test_each_suspect_gets_the_engine_alone_and_a_slow_one_makes_room():
    admission, (first, last) = after_a_death("ab", gateway_isolation_seconds=10)
    assert after_a_trial(admission, 0) == [NameSuspect(last, "crash"), Admit(last)]
    assert (admission.wake_at, admission.advance(5)) == (5, [Interrupt(last)])
    admission.ask(last, 5)
    assert after_a_trial(admission, 5) == [NameSuspect(first, "crash"), Admit(first)]
    admission.left(first, 0)
    assert after_a_trial(admission, 6) == [NameSuspect(None), Admit(last)]


def test_a_death_by_an_outside_signal_has_no_suspects_and_new_requests_take_turns_with_old_ones():
    admission = Admission(Options(gateway_hold_requests=1))
    admission.engine_came_up(None, 0)
    streams = [asking(admission, text)[0] for text in "abc"]
    admission.engine_died(0)
    (held, answer), (_, one_too_many) = asking(admission, "held"), asking(admission, "refused")
    assert (answer, type(one_too_many), [admission.ask(each, 0) for each in streams]) == (
        None,
        Refuse,
        [None] * 3,
    )
    admission.engine_came_up(None, 0)
    assert [admission.advance(now) for now in (0, 1)] == [[Admit(held)], [Admit(streams[0])]]
    assert isinstance(asking(admission, "new")[1], Admit)


def test_the_crash_dump_narrows_the_suspects_and_puts_the_newcomer_first():
    step = FatalStep(new=("cmpl-a-0-1f",), running=("cmpl-a-0-1f", "cmpl-b-0-2e"))
    admission, (new, old, queued) = after_a_death("abc", Crash("crash", step))
    assert after_a_trial(admission, 0)[-1] == Admit(new)
    assert [bool(admission.search.wants(each, 0)) for each in (old, queued)] == [True, False]


def test_many_suspects_hold_other_clients_for_two_seconds():
    admission, _ = after_a_death([str(number) for number in range(500)])
    after_a_trial(admission, 0)
    other, _ = asking(admission, "other", 0.5)
    admission.advance(0.5)
    admission.advance(1)
    assert admission.wake_at == 2.5
    assert after_a_trial(admission, 2.5) == [NameSuspect(None), Admit(other)]
    assert admission.is_open


def dying_again(admission, requests, now, crash=CRASH):
    admission.running.update(requests)
    admission.engine_died(now)
    answers = [admission.ask(each, now) for each in requests]
    admission.engine_came_up(crash, now)
    return answers


@pytest.mark.parametrize(("suspects", "others_wait"), [(1, 12), (5, 2)])
def test_a_few_suspects_of_two_deaths_get_as_long_as_the_last_one_took(suspects, others_wait):
    admission, requests = after_a_death("abcde"[:suspects])
    dying_again(admission, requests, 8)
    admission.advance(8)
    asking(admission, "other", 8)
    assert admission.advance(8) == []
    admission.search.trial_ended(worked=True)
    admission.advance(8)
    assert SendTrial() not in admission.advance(7.9 + others_wait)
    assert admission.advance(8 + others_wait) == [SendTrial()]


def test_a_body_that_was_at_four_deaths_is_not_let_in_again_by_a_retry():
    admission, requests = after_a_death("a")
    for now in (1, 2, 3):
        dying_again(admission, requests, now)
    assert asking(admission, "a", 4)[1].refusal.fate == "lost"


def test_a_convicted_request_is_refused_even_where_its_body_is_not():
    admission, (killer,) = after_a_death("a", gateway_quarantine_seconds=0)
    dying_again(admission, [killer], 1, CRASH._replace(is_explained=True))
    assert [each.refusal.status for each in admission.advance(1)] == [422]


def test_large_uploads_do_not_crowd_a_small_request_out_of_the_queue():
    admission = Admission(Options())
    for _ in range(3):
        admission.arrived(ClientRequest("POST", "/v1/completions", 10**8))
    assert asking(admission, "small")[1] is None


def test_a_suspect_that_was_answered_is_no_longer_named_and_the_last_one_is_reported():
    admission, (only,) = after_a_death("a")
    after_a_trial(admission, 0)
    only.succeeded = True
    assert admission.left(only, 0) == [ReportPassed("crash")]
    assert admission.advance(1) == [NameSuspect(None), SendTrial()]


def test_suspicion_expires():
    admission, (gone,) = after_a_death("a")
    admission.left(gone, 0)
    assert [type(asking(admission, "a", now)[1]) for now in (299, 301)] == [type(None), Admit]


def test_a_quarantine_refuses_only_identical_bodies():
    admission = Admission(Options())
    admission.engine_came_up(None, 0)
    admission.quarantined = {"a"}
    assert [type(asking(admission, text)[1]) for text in "ab"] == [Refuse, Admit]


@pytest.mark.parametrize(("has_output_since", "suspects"), [(False, 1), (True, 0)])
def test_a_request_that_left_is_a_suspect_unless_the_engine_has_worked_since(has_output_since, suspects):
    admission = Admission(Options())
    admission.engine_came_up(None, 0)
    admission.left(asking(admission, "a", 1)[0], 10)
    if has_output_since:
        admission.engine_gave_output(11)
    admission.engine_died(60)
    assert len(admission.last_requests(60).ran_for) == suspects


def test_after_a_hang_the_request_that_came_as_the_silence_began_goes_first():
    admission = Admission(Options())
    admission.engine_came_up(None, 0)
    admission.engine_gave_output(20)
    requests = [
        asking(admission, text, now)[0] for text, now in (("early", 1), ("killer", 19.9), ("late", 50))
    ]
    admission.engine_died(80)
    for each in requests:
        admission.ask(each, 80)
    admission.engine_came_up(CRASH._replace(silent_for=58), 80)
    assert after_a_trial(admission, 80)[-1] == Admit(requests[1])


@pytest.mark.parametrize(("text", "interrupts"), [("killer", True), ("bystander", False)])
def test_only_a_strong_suspect_that_comes_back_late_has_the_engine_emptied_for_it(text, interrupts):
    admission = Admission(Options())
    admission.engine_came_up(None, 0)
    for each, at in (("bystander", 1), ("killer", 9)):
        admission.left(asking(admission, each, at)[0], 10)
    admission.engine_died(10)
    admission.engine_came_up(CRASH, 10)
    other, _ = asking(admission, "other", 11)
    asking(admission, text, 12)
    assert admission.advance(12) == [Interrupt(other)] * interrupts


def test_a_drain_refuses_only_the_requests_that_come_after_it():
    admission = Admission(Options())
    held, _ = asking(admission, "held")
    admission.is_drained = True
    assert isinstance(asking(admission, "new")[1], Refuse)
    admission.engine_came_up(None, 0)
    assert admission.advance(1) == [Admit(held)]


@given(st.lists(st.tuples(st.sampled_from("aabbcdfffttuuw"), st.integers(0, 9)), min_size=10, max_size=80))
def test_a_named_suspect_is_alone_and_no_request_waits_for_ever(moves):
    admission, now = Admission(Options()), 0.0
    waiting, running, is_up, trial = set(), set(), False, False

    def obey(commands):
        nonlocal trial
        for command in commands:
            match command:
                case Admit(request):
                    assert is_up
                    waiting.remove(request), running.add(request)
                case Refuse(request):
                    waiting.remove(request), admission.left(request, now)
                case NameSuspect(request):
                    assert request is None or not running
                case SendTrial():
                    trial = True
                case Interrupt(request):
                    running.remove(request), waiting.add(request)
                    obey(filter(None, [admission.ask(request, now)]))

    def move(kind, number):
        nonlocal is_up, trial, now
        if kind in "abc":
            request, answer = asking(admission, f"{kind}{number % 3}", now)
            waiting.add(request), obey(filter(None, [answer]))
        elif kind == "d" and is_up:
            admission.engine_died(now)
            is_up, trial, lost = False, False, sorted(running, key=admission.present.get)
            running.clear(), waiting.update(lost)
            obey(filter(None, [admission.ask(each, now) for each in lost]))
        elif kind == "f" and running:
            request = sorted(running, key=admission.present.get)[number % len(running)]
            running.remove(request), admission.left(request, now)
        elif kind == "t" and trial:
            trial = False
            admission.search.trial_ended(worked=number > 0)
        elif kind == "u" and not is_up:
            is_up = True
            admission.engine_came_up([None, CRASH, CRASH._replace(is_explained=True)][number % 3], now)
        now += number * (kind == "w")
        obey(admission.advance(now))

    for each in moves:
        move(*each)
    for _ in range(200):
        for kind in "utfw" if waiting else "":
            move(kind, 1)
    assert not waiting
