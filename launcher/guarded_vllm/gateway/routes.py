"""The routes of vLLM by what may be done with them, from vllm/entrypoints/ in 0.10.1 to 0.35.0."""

import re

HEALTH = ("/health", "/health_generate", "/ping")
NEVER_HELD = (*HEALTH, "/metrics")
NEEDS_A_KEY = ("/v1", "/v2", "/inference", "/cohere")

# A route that is not listed is taken to change state.
INFERENCE = re.compile(
    r"/v1/((chat/)?completions(/batch)?|embeddings|responses|messages|audio/(transcriptions|translations))"
    r"|(/v[12])?/(score|rerank)|/v2/embed|/inference/v1/generate|/cohere/v2/chat|/v1/(decisions|systemone)"
    r"|/(pooling|classify|invocations|generative_scoring)"
)
TEXT_WORK = re.compile(r"/(de)?tokenize|/v1/messages/count_tokens|(/v1|/cohere)/[\w/]+/(de)?render")
# On these routes vLLM's own id of a request holds its X-Request-Id.
TAKES_AN_ID = re.compile(r"/v1/((chat/)?completions|embeddings|messages)")
# Their answers change only with the launch and its adapters.
CONSTANT = ("/v1/models", "/version")
