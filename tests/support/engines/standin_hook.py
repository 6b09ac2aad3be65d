"""The stand-in's part in resuming a stream, as real vLLM plays it with the guard's middleware."""

import json
from contextlib import aclosing


class Hook:
    def __init__(self, settings, headers):
        stated = headers.get("x-guarded-vllm-past")
        self.is_on = stated is not None and "--middleware guarded_vllm_resume.Middleware" in (settings or "")
        self.length = int(stated) if self.is_on else 0
        self.unsent = []

    def fields_in(self, body):
        self.past = [json.loads(line)[1][0][1][0] for line in body[: self.length].splitlines()]
        self.fields = json.loads(body[self.length :])
        return self.fields

    def comments(self):
        unsent, self.unsent = self.unsent, []
        return "".join(f": guarded-vllm {each}\n\n" for each in unsent if self.is_on)

    async def noting(self, tokens_after):
        """A stream under a grammar starts again, and comes out otherwise if it is sampled."""
        restarts = "response_format" in self.fields
        self.unsent += ["restarts"] if restarts else []
        self.unsent += ["samples"] if restarts and self.fields.get("temperature") else []
        for token in self.past:
            yield token
        if restarts and self.past and self.fields.get("temperature"):
            self.unsent.append("differs")
            return
        async with aclosing(tokens_after(self.past)) as tokens:
            async for token in tokens:
                self.unsent.append(f"[0,[[0,[{token}]]]]")
                yield token
