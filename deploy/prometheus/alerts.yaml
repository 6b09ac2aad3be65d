# Scrape the guard's --status-port in a job named guarded-vllm.
groups:
  - name: guarded-vllm
    rules:
      - alert: GuardedVllmCrashLoop
        expr: sum without (category) (increase(guarded_vllm_restarts_total[30m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: vLLM on {{ $labels.instance }} keeps failing. Run `guarded-vllm incidents` there.
      - alert: GuardedVllmDown
        # A guard that gave up has exited, so its port no longer answers.
        expr: (guarded_vllm_ready + guarded_vllm_drained or up{job="guarded-vllm"}) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: vLLM on {{ $labels.instance }} does not serve. Run `guarded-vllm status` there.
      - alert: GuardedVllmReloadFailed
        expr: increase(guarded_vllm_reloads_total{outcome="rolled_back"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A reload on {{ $labels.instance }} paused service and was rolled back. The old launch serves.
      - alert: GuardedVllmLeftDrained
        expr: guarded_vllm_drained == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: vLLM on {{ $labels.instance }} has been out of rotation for an hour. Run `guarded-vllm undrain` there.
      - alert: GuardedVllmDegraded
        expr: guarded_vllm_remedy{costly="true"} == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: vLLM on {{ $labels.instance }} has run with {{ $labels.remedy }} for hours.
      - alert: GuardedVllmUselessSpeculation
        expr: guarded_vllm_useless_speculation == 1
        labels: {severity: warning}
        annotations:
          summary: vLLM on {{ $labels.instance }} accepts almost no drafts. A restart drops speculation.
      - alert: GuardedVllmLostRequests
        expr: increase(guarded_vllm_requests_total{fate="lost"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The gateway on {{ $labels.instance }} has lost requests. Run `guarded-vllm incidents` there.
      - alert: GuardedVllmAbandonedRequests
        expr: increase(guarded_vllm_requests_total{fate="abandoned"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Clients of {{ $labels.instance }} gave up waiting for an engine. Raise their timeouts, or add a peer.
      - alert: GuardedVllmWrongAnswers
        expr: guarded_vllm_answer_check{verdict="wrong"} == 1 or increase(guarded_vllm_corrupted_requests_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: vLLM on {{ $labels.instance }} gives wrong answers. Run `guarded-vllm verify` there.
