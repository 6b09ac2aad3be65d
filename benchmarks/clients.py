"""The clients of the recovery benchmark."""

import threading
import time
from itertools import pairwise

import httpx

BODY = {"prompt": "Once upon a time", "max_tokens": 16, "temperature": 0, "ignore_eos": True, "stream": True}


class Clients:
    """Two streaming clients that try again a second after each failure."""

    def __init__(self, url):
        self.answered = self.failed = 0
        self._url = url
        self._good_tokens = []
        self._done = threading.Event()

    def __enter__(self):
        for _ in range(2):
            threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def good_token(self, after):
        """When the first one came, of an answer that went on to its proper end."""
        return min((at for at in self._good_tokens if at > after), default=None)

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(sorted(self._good_tokens)))

    def _run(self):
        while not self._done.is_set():
            if tokens := self._ask():
                self.answered += 1
                self._good_tokens += tokens
            else:
                self.failed += 1
                self._done.wait(1)

    def _ask(self):
        try:
            with httpx.stream(
                "POST", f"{self._url}/v1/completions", json=BODY, timeout=None, verify=False
            ) as answer:
                events = [(time.monotonic(), line) for line in answer.iter_lines() if '"text"' in line]
        except httpx.TransportError:
            return []
        is_whole = events and '"finish_reason":"length"' in events[-1][1]
        # The gateway's keep-alives are events with no text.
        return [at for at, line in events if '"text":""' not in line] if is_whole else []


def send_killer(url, patience):
    """Send it, and after a server error once more when the server is back, as a retrying client would."""

    def status():
        try:
            headers = {"X-Request-Id": "killer"}
            return httpx.post(
                f"{url}/v1/completions", json={"prompt": "Killer"}, headers=headers, timeout=None
            ).status_code
        except httpx.TransportError:
            return None

    deadline = time.monotonic() + patience
    if status() != 422:
        time.sleep(10)  # The dying server still answers for a moment.
        while time.monotonic() < deadline and status() is None:
            time.sleep(1)
