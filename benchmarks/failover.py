"""The longest pause that streaming clients of one replica see while its peer takes over, on real vLLM."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import median

import httpx
from common import fresh, heading, is_healthy, row
from recovery import FAULTS, end, launch, supervisord
from restart import to_the_next_good_token, url_of
from support.guard import eventually
from support.models import CHAT_MODEL
from support.real import USUAL, RealSite
from support.replicas import await_condition, replicas

RUNS = 3
BODY = {"prompt": "Once upon a time", "max_tokens": 48, "temperature": 0, "ignore_eos": True, "stream": True}


class Client:
    """It streams one request after another, and notes when each token came."""

    def __init__(self, url, number):
        self.tokens_at = []
        self.texts = []
        self.is_done = threading.Event()
        self.thread = threading.Thread(target=self._run, args=(url, number))

    def _run(self, url, number):
        with httpx.Client(timeout=None, verify=False) as http:
            while not self.is_done.is_set():
                body = BODY | {"user": f"{number} {len(self.texts)}"}  # No request is another's retry.
                try:
                    self.texts.append(self._text(http, url, body))
                except (httpx.HTTPError, LookupError):
                    self.texts.append(None)

    def _text(self, http, url, body):
        text = ""
        with http.stream("POST", f"{url}/v1/completions", json=body) as answer:
            for line in answer.raise_for_status().iter_lines():
                if line.startswith("data: {") and (piece := json.loads(line[6:])["choices"][0]["text"]):
                    self.tokens_at.append(time.monotonic())
                    text += piece
        return text


@contextmanager
def streaming(url):
    clients = [Client(url, number) for number in range(2)]
    for each in clients:
        each.thread.start()
    try:
        eventually(
            lambda: all(each.texts and len(each.tokens_at) > BODY["max_tokens"] + 5 for each in clients), 300
        )
        yield clients
    finally:
        for each in clients:
            each.is_done.set()
        for each in clients:
            each.thread.join()


def meet(guard, peer, act):
    """Return the longest pause of any one client, the failed requests, and those whose text changed."""
    await_condition(guard.site, peer, "ready")
    starts = len(guard.events("ready"))
    with streaming(guard.url) as clients:
        act(guard.site)
        guard.wait_for("ready", starts + 1)
    texts = [text for each in clients for text in each.texts]
    pause = max(later - earlier for each in clients for earlier, later in pairwise(each.tokens_at))
    return pause, texts.count(None), sum(text not in (None, texts[0]) for text in texts)


ACTS = {
    "killed worker": FAULTS["killed worker"],
    "killed API server": FAULTS["killed API server"],
    "reload": lambda site: site.run("reload").check_returncode(),
    "a crash that a request could have caused": lambda site: site.fault(once=True),
}

if __name__ == "__main__":
    with ExitStack() as stack:
        plain, site, peer = (stack.enter_context(fresh(RealSite)) for _ in range(3))
        stack.callback(end, supervisord(plain, launch(plain)))
        guard, _ = replicas([site, peer], CHAT_MODEL, *USUAL)
        eventually(lambda: is_healthy(url_of(plain)), 600)
        baseline, runs = [], {name: [] for name in ACTS}
        for _ in range(RUNS):
            baseline.append(to_the_next_good_token(plain, "killed worker"))
            for name, act in ACTS.items():
                runs[name].append(meet(guard, peer, act))
    heading(
        "With a peer",
        "Longest pause, median",
        "Spread",
        "Of supervisord's",
        "Failed requests",
        "Changed texts",
    )
    seconds = median(each.seconds for each in baseline)
    spread = f"{min(baseline).seconds:.1f} to {max(baseline).seconds:.1f}"
    row(
        "killed worker, under supervisord alone",
        f"{seconds:.1f} s",
        spread,
        "1.000",
        sum(each.failed for each in baseline),
        "-",
    )
    for name, results in runs.items():
        pauses, failed, changed = zip(*results, strict=True)
        spread = f"{min(pauses):.2f} to {max(pauses):.2f}"
        row(
            name,
            f"{median(pauses):.2f} s",
            spread,
            f"{median(pauses) / seconds:.3f}",
            sum(failed),
            sum(changed),
        )
