"""The stand-in's HTTP routes."""

import asyncio
import codecs
import hashlib
import itertools
import json
import os
import time
from collections import Counter

import faults
from aiohttp import web
from standin_hook import Hook

TEXT = "The cat 猫が窓のそばで眠っている。 sleeps 😺 on. ".encode()
DEAD = {"error": {"message": "EngineCore encountered an issue.", "type": "InternalServerError", "code": 500}}
SECONDS_PER_TOKEN = float(os.environ.get("STANDIN_SECONDS_PER_TOKEN", 0.002))
ACCEPTANCE = float(os.environ.get("STANDIN_ACCEPTANCE", 0.6))
DRAFT_LENGTH = int(os.environ.get("STANDIN_DRAFT_LENGTH", 3))
LOGPROBS = json.loads(os.environ.get("STANDIN_LOGPROBS", "null"))
REFUSES_WITH = json.loads(os.environ.get("STANDIN_REFUSES_WITH", "{}"))
"""It gives, by the start of a path, the status with which a middleware of the user's refuses it."""
TOO_BUSY = {
    "error": {
        "message": "The engine has reached its prefill token backlog limit. Please try again later or on a different instance.",
        "type": "ServiceUnavailableError",
        "code": 503,
    }
}
EMBEDS = bool(os.environ.get("STANDIN_EMBEDS"))
HEARS_ONLY = bool(os.environ.get("STANDIN_HEARS_ONLY"))
REFUSES_GREEDY = bool(os.environ.get("STANDIN_REFUSES_GREEDY"))
FAULT_TOLERANCE = os.environ.get("STANDIN_FAULT_TOLERANCE", "/v1/fault_tolerance/status")
NEVER_COPIES = bool(os.environ.get("STANDIN_NEVER_COPIES"))
BLOCK = 128
IGNORES_THE_HOOK = bool(os.environ.get("STANDIN_IGNORES_THE_HOOK"))


class EngineDead(Exception):
    pass


class Api:
    def __init__(self, server):
        self.server = server
        self.context = int(server.flag("max-model-len", 4096))
        self.key = server.flag("api-key") or os.environ.get("VLLM_API_KEY")
        self.generation_config = json.loads(server.flag("override-generation-config", "{}"))
        self.counts = Counter()
        self.dead = asyncio.Event()
        self.hung = self.asleep = self.rescaling = self.paused = self.faulted = False
        self.ranks = int(server.flag("data-parallel-size", 1))
        self.hung_ranks = set()
        self.next_rank = itertools.cycle(map(str, range(self.ranks)))
        self.scheduler = ""
        """While it is `stuck` or `prefilling again`, the loop turns and no request gets an answer."""
        self.awaits_a_restore = self.hung = "--checkpoint-prepare-on-startup" in server.ARGV
        self.name = server.flag("served-model-name", "model")
        adapter, _, path = server.flag("lora-modules", "").partition("=")
        self.models = {self.name: None} | ({adapter: path} if adapter else {})
        """Each adapter has its path."""
        self.batch = {}
        self.cached = set()
        self.damage = set()
        self.stepping = asyncio.Event()
        self.stepping.set()
        self.slots = asyncio.Semaphore(int(server.flag("max-num-seqs", 4096)))
        self.has_faults = not os.environ.get("STANDIN_FAST")

    def die(self, fault=None):
        if not self.dead.is_set():
            self.dead.set()
            if fault:
                self.server.log_exception(
                    "EngineCore", "core.py", "EngineCore encountered a fatal error.", fault
                )
            self.server.log(
                "APIServer",
                "ERROR",
                "async_llm.py",
                "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
            )
            if not os.environ.get("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"):
                asyncio.get_running_loop().call_later(0.05, self.server.leave, 0)

    def dump_the_step(self):
        new = ", ".join(
            f"NewRequestData(req_id={each},prompt_token_ids_len=3)"
            for each, token in self.batch.items()
            if not token
        )
        scheduled = ", ".join(f"{each}: 1" for each in self.batch)
        dump = f"SchedulerOutput(scheduled_new_reqs=[{new}], num_scheduled_tokens={{{scheduled}}}, total_num_scheduled_tokens=1)"
        self.server.log(
            "EngineCore", "ERROR", "dump_input.py", f"Dumping scheduler output for model execution: {dump}"
        )

    async def drained(self, seconds):
        deadline = time.monotonic() + seconds
        while self.counts["running"] and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self.counts["running"]:  # With a stream open, it never exits.
            self.hung = True
            await asyncio.Future()
        await asyncio.sleep(0.05)

    async def __call__(self, request):
        if (
            self.key
            and request.path.startswith("/v1")
            and request.headers.get("Authorization") != f"Bearer {self.key}"
        ):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if self.rescaling and request.path not in ("/health", "/health_checks"):
            return web.json_response(
                {"error": "The model is currently scaling. Please try again later."}, status=503
            )
        refusal = next(
            (status for path, status in REFUSES_WITH.items() if request.path.startswith(path)), None
        )
        if refusal and request.path != "/health_checks":
            self.counts["health checks"] += request.path == "/health"
            return web.Response(status=refusal)
        try:
            return await self.route(request)
        except EngineDead:
            return web.json_response(DEAD, status=500)

    async def route(self, request):
        match request.path:
            case "/health_checks":
                return web.json_response(self.counts["health checks"])
            case "/health":
                self.counts["health checks"] += 1
                return web.Response(
                    status=503 if self.dead.is_set() or self.counts.pop("stumbles", 0) else 200
                )
            case "/health_generate":
                if self.hung_ranks:
                    await asyncio.sleep(float(request.query["timeout_s"]))
                    timeout = {"reason": "probe_timeout", "engine_ranks": list(map(int, self.hung_ranks))}
                    return web.json_response(timeout, status=503)
                if not self.scheduler:
                    await self.step("health", 0)
                return web.json_response({})
            case "/checkpoint/status" | "/checkpoint/restore":
                if request.method == "POST":
                    self.awaits_a_restore = self.hung = False
                return web.json_response({"state": "prepared" if self.awaits_a_restore else "running"})
            case "/scheduler":
                self.scheduler = request.query["is"]
                self.hung = True
                return web.Response()
            case "/v1/audio/transcriptions" if HEARS_ONLY:
                assert (await request.post())["file"].file.read(4) == b"RIFF"
                await self.step("speech", 0)
                return web.json_response({"text": ""})
            case "/metrics":
                return web.Response(text=self.metrics())
            case "/v1/models":
                cards = [
                    {
                        "id": name,
                        "root": path or name,
                        "parent": path and self.name,
                        "max_model_len": self.context,
                    }
                    for name, path in self.models.items()
                ]
                return web.json_response({"data": cards})
            case "/version":
                return web.json_response({"version": "0.32.0"})
            case "/v1/unload_lora_adapter":
                del self.models[(await request.json())["lora_name"]]
                return web.Response(text="Success")
            case "/v1/completions" | "/v1/chat/completions" if not (EMBEDS or HEARS_ONLY):
                hook = Hook(None if IGNORES_THE_HOOK else self.server.SETTINGS, request.headers)
                return await self.complete(request, hook.fields_in(await request.content.read()), hook)
            case "/v1/embeddings" if EMBEDS:
                await self.on_rank(next(self.next_rank))  # This route ignores the header.
                await self.step("embedding", 0)
                return web.json_response({"data": [{"embedding": [0.5]}], "usage": {"total_tokens": 1}})
            case "/detokenize":
                return web.json_response(
                    {
                        "prompt": bytes(json.loads(await request.content.read())["tokens"]).decode(
                            errors="replace"
                        )
                    }
                )
            case "/v1/load_lora_adapter":
                self.server.note("requests", id="lora")
                await self.step("lora", 0)
                if name := (fields := await request.json()).get("lora_name"):
                    self.models[name] = fields.get("lora_path")
                return web.Response(text="Success")
            case "/sleep":
                self.asleep = self.hung = True
                return web.Response()
            case "/scale_elastic_ep" | "/pause" | "/stop_profile":
                self.rescaling, self.paused = request.path == "/scale_elastic_ep", request.path == "/pause"
                if request.path == "/stop_profile":
                    self.server.log("APIServer", "INFO", "api_router.py", "Stopping profiler...")
                self.hung = True
                return web.Response()
            case "/is_paused":
                return web.json_response({"is_paused": self.paused})
            case path if path == FAULT_TOLERANCE:
                return web.json_response(
                    {"engines": [{"id": 0, "status": "unhealthy" if self.faulted else "healthy"}]}
                )
            case "/hang_rank":
                self.hung_ranks.add(request.query["rank"])
                return web.Response()
            case "/v1/realtime":
                return await self.echo_messages(request)
            case path if path.startswith("/echo"):
                body = hashlib.sha256(await request.content.read()).hexdigest()
                seen = {
                    "method": request.method,
                    "path": request.raw_path,
                    "headers": list(request.headers.items()),
                    "body": body,
                }
                return web.json_response(
                    seen, status=418, headers=[("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
                )
        return web.json_response({"detail": "Not Found"}, status=404)

    def metrics(self):
        if "--disable-log-stats" in self.server.ARGV:
            return ""
        figures = {
            "generation_tokens_total": self.counts["tokens"],
            "num_requests_running": self.counts["running"],
            'engine_sleep_state{sleep_state="awake"}': int(not self.asleep),
        }
        if self.scheduler:
            self.counts["readings"] += 1
            is_stuck = self.scheduler == "stuck"
            figures["num_requests_running"], figures["num_requests_waiting"] = int(not is_stuck), 3
            figures["kv_cache_usage_perc"] = 0.9 if is_stuck else (0.3, 0.6, 0.9)[self.counts["readings"] % 3]
        if self.ranks > 1:
            figures = {
                f'generation_tokens_total{{engine="{rank}"}}': self.counts[str(rank)]
                for rank in range(self.ranks)
            }
        if os.environ.get("VLLM_COMPUTE_NANS_IN_LOGITS"):
            figures["corrupted_requests_total"] = self.counts["corrupted"]
        if self.server.flag("speculative-config"):
            drafted = DRAFT_LENGTH * self.counts["tokens"]
            figures["spec_decode_num_drafts_total"] = self.counts["tokens"]
            figures["spec_decode_num_draft_tokens_total"] = drafted
            figures["spec_decode_num_accepted_tokens_total"] = int(drafted * ACCEPTANCE)
        return "".join(f"vllm:{name} {value}\n" for name, value in figures.items())

    async def on_rank(self, rank):
        if rank in self.hung_ranks:
            await self.dead.wait()
        self.counts[rank] += 1

    async def echo_messages(self, request):
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(request)
        async for message in socket:
            if message.data == "close":
                await socket.close(code=4000, message=b"as asked")
            else:
                await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data)
        return socket

    async def step(self, request_id, token):
        """Whether the token is garbage."""
        await asyncio.sleep(SECONDS_PER_TOKEN)
        fault = (
            faults.due("step", self.server.SETTINGS, request_id, token)
            if self.has_faults and not self.hung and not self.dead.is_set()
            else {}
        )
        if self.counts["running"] < fault.get("running", 0):
            fault = {}
        match fault.get("do"):
            case "raise":
                self.dump_the_step()
                self.die(fault)
            case "raise-then-hang":
                self.server.log_exception(
                    "Worker_TP1", "multiproc_executor.py", "WorkerProc hit an exception.", fault
                )
                self.hung = self.faulted = True
            case "compile" | "slow":
                self.stepping.clear()
                await asyncio.to_thread(
                    faults.compile_for if fault["do"] == "compile" else time.sleep, fault["seconds"]
                )
                self.stepping.set()
            case "hang":
                self.hung = True
            case "damage-weights" | "damage-cache" | "damage-batch":
                self.damage.add(fault["do"])
            case "stumble":
                self.counts["stumbles"] = 1
                raise EngineDead
            case "exit":
                os._exit(fault.get("status", 137))
            case "allocate":
                [b"x" * (16 << 20) for _ in range(128)]
            case "print":
                for _ in range(fault.get("times", 1)):
                    print(fault["say"], flush=True)
        await self.stepping.wait()
        if self.hung:
            await self.dead.wait()
        if self.dead.is_set():
            raise EngineDead
        self.counts["tokens"] += 1
        self.counts["corrupted"] += fault.get("do") == "garbage" and not token
        return fault.get("do") == "garbage"

    async def tokens(self, request_id, prompt, count, is_sampled):
        """A greedy one depends on its position alone, so a right continuation equals the uncut answer."""
        began = bytes(prompt).rfind(b">") + 1
        text = os.urandom(40).hex().encode() if is_sampled else TEXT
        copy = [] if is_sampled or NEVER_COPIES else copied(prompt)
        is_a_hit = self.is_a_prefix_hit(prompt)
        async with self.slots:
            self.counts["running"] += 1
            own_id = f"chatcmpl-{request_id}-{os.urandom(4).hex()}"
            try:
                for index in range(count):
                    self.batch[own_id] = index
                    garbage = await self.step(request_id, index)
                    if garbage:
                        yield ord("!")
                    elif index < len(copy) and not self.is_damaged(is_a_hit):
                        yield copy[index]
                    else:
                        yield text[(len(prompt) - began + index) % len(text)]
            finally:
                self.counts["running"] -= 1
                self.batch.pop(own_id, None)

    def is_a_prefix_hit(self, prompt):
        if len(prompt) < BLOCK or "--no-enable-prefix-caching" in self.server.SETTINGS:
            return False
        was_cached = (block := bytes(prompt[:BLOCK])) in self.cached
        self.cached.add(block)
        return was_cached

    def is_damaged(self, is_a_hit):
        strikes = {
            "damage-weights": True,
            "damage-cache": is_a_hit,
            "damage-batch": self.counts["running"] > 1,
        }
        return any(strikes[each] for each in self.damage)

    async def complete(self, request, fields, hook):
        if fields.get("model") not in (None, *self.models):
            self.server.log(
                "APIServer",
                "ERROR",
                "serving.py",
                f"Error with model error=The model `{fields['model']}` does not exist.",
            )
            return web.json_response({"error": {"message": "No such model.", "code": 404}}, status=404)
        chat = "messages" in fields
        prompt = f"<{fields['messages'][-1]['content']}>" if chat else fields["prompt"]
        prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
        if len(prompt) > 5 * self.context:
            return web.json_response(
                {"error": {"message": "Too long.", "type": "BadRequestError", "code": 400}}, status=400
            )
        request_id = request.headers.get("X-Request-Id", f"{time.monotonic_ns():x}")
        if self.counts["running"] >= int(self.server.flag("max-num-queued-tokens", 10**9)):  # Here, requests.
            if fields.get("stream") and "as-an-event" in request_id:
                return web.Response(
                    text=f"data: {json.dumps(TOO_BUSY)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
                )
            return web.json_response(TOO_BUSY, status=503)
        if "P2pNccl" in self.server.SETTINGS and "___decode_addr_" not in request_id:
            self.die({"say": f"ValueError: Request id {request_id} does not contain hostname and port"})
        if REFUSES_GREEDY and fields.get("temperature") == 0:
            return web.json_response({"error": {"message": "Sample, please.", "code": 400}}, status=400)
        await self.on_rank(request.headers.get("X-data-parallel-rank", "0"))
        count = fields.get("max_tokens") or (self.context - len(prompt) if chat else 16)
        count = min(count, self.generation_config.get("max_new_tokens", count))
        if self.has_faults:
            self.server.note(
                "requests",
                id=request_id,
                at=time.time(),
                prompt=len(prompt),
                fields=sorted(fields),
                kv=fields.get("kv_transfer_params"),
            )
        head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": self.name,
        }
        usage = {
            "prompt_tokens": len(prompt),
            "total_tokens": len(prompt) + count,
            "completion_tokens": count,
        }
        tokens = hook.noting(
            lambda given: self.tokens(
                request_id, prompt + given, count - len(given), fields.get("temperature")
            )
        )
        try:
            if fields.get("stream"):
                return await self.stream(request, chunks(fields, head, prompt, usage, tokens), hook)
            pieces = [token if isinstance(token, bytes) else bytes([token]) async for token in tokens]
            text = b"".join(pieces).decode(errors="replace")
        finally:
            await tokens.aclose()
        choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        if LOGPROBS and fields.get("logprobs"):
            choice["logprobs"] = {"token_logprobs": LOGPROBS}
        return web.json_response(
            {**head, "choices": [{"index": 0, **choice, "finish_reason": "length"}], "usage": usage}
        )

    async def stream(self, request, chunks, hook):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        try:
            async for chunk in chunks:
                event = f"data: {json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"
                await response.write(f"{hook.comments()}{event}".encode())
        except EngineDead:
            await response.write(f"data: {json.dumps(DEAD)}\n\n".encode())
        await response.write(f"{hook.comments()}data: [DONE]\n\n".encode())
        return response


def copied(prompt):
    """Real models go on with a list that they have seen twice. Here alone, a token is a word and no byte."""
    words = bytes(prompt).split()
    if len(words) < 50 or words[:10] != words[-10:] or len(set(words[:10])) < 10:
        return []
    return [b" " + word for word in words[10:]]


async def chunks(fields, head, prompt, usage, tokens):
    chat, with_ids = "messages" in fields, fields.get("return_token_ids")
    decoder, sent = codecs.getincrementaldecoder("utf-8")("replace"), 0
    async for token in tokens:
        sent += 1
        text, ids = decoder.decode(bytes([token])), [token] if with_ids else None
        prompt_ids = prompt if with_ids and sent == 1 else None
        finish = "length" if sent == usage["completion_tokens"] else None
        if chat and sent == 1:
            role = {
                "index": 0,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            yield {**head, "choices": [role], "prompt_token_ids": prompt_ids}
        choice = {
            "index": 0,
            **({"delta": {"content": text}} if chat else {"text": text}),
            "logprobs": None,
            "finish_reason": finish,
        }
        choice |= {"stop_reason": None} if finish or not chat else {}
        yield {
            **head,
            "choices": [choice | ({} if chat else {"prompt_token_ids": prompt_ids}) | {"token_ids": ids}],
        }
    if (fields.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": usage}
