# docker compose -f deploy/compose/arc.yaml up --build
name: guarded-vllm
services:
  vllm:
    build:
      context: ../..
      args:
        VLLM_IMAGE: vllm/vllm-openai-xpu:latest
    # Set no `entrypoint`, which would run vLLM without the guard.
    # One server has no replica to fall back on, so a standby keeps its pauses short.
    command: Qwen/Qwen3-0.6B --standby --shutdown-timeout 60 --status-port 8001
    # The drain, and time to stop the workers gently.
    stop_grace_period: 100s
    # Docker also restarts a guard that has given up. `docker compose logs` then shows why.
    restart: unless-stopped
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    environment:
      - HF_TOKEN
      - VLLM_API_KEY
    ipc: host
    devices:
      - /dev/dri:/dev/dri
    volumes:
      # Without it, oneCCL fails on several cards.
      - /dev/dri/by-path:/dev/dri/by-path:ro
      - state:/var/lib/guarded-vllm
      - compile-cache:/root/.cache/vllm
      - models:/root/.cache/huggingface
volumes:
  state:
  compile-cache:
  models:
