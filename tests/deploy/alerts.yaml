rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'guarded_vllm_restarts_total{instance="a", category="hang"}', values: 0x5 1 2x30}
      - {series: 'guarded_vllm_restarts_total{instance="a", category="compile"}', values: 0x8 1 2x30}
      - {series: 'guarded_vllm_ready{instance="a", job="guarded-vllm"}', values: 1x5 0x8}
      - {series: 'guarded_vllm_drained{instance="a", job="guarded-vllm"}', values: 0x14}
      # A drained instance is not down.
      - {series: 'guarded_vllm_ready{instance="b", job="guarded-vllm"}', values: 0x30}
      - {series: 'guarded_vllm_drained{instance="b", job="guarded-vllm"}', values: 1x30}
      - {series: 'up{instance="a", job="guarded-vllm"}', values: 1x14 0x30}
      - {series: 'guarded_vllm_remedy{instance="a", remedy="eager", costly="true"}', values: 1+0x400}
      - {series: 'guarded_vllm_requests_total{instance="a", fate="lost"}', values: 0x9 3x30}
      - {series: 'guarded_vllm_requests_total{instance="a", fate="abandoned"}', values: 0x9 1x30}
      - {series: 'guarded_vllm_answer_check{instance="a", verdict="wrong"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: GuardedVllmLostRequests, eval_time: 8m, exp_alerts: []}
      - alertname: GuardedVllmLostRequests
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, fate: lost, severity: warning}
            exp_annotations: {summary: The gateway on a has lost requests. Run `guarded-vllm incidents` there.}
      - {alertname: GuardedVllmAbandonedRequests, eval_time: 8m, exp_alerts: []}
      - alertname: GuardedVllmAbandonedRequests
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, fate: abandoned, severity: warning}
            exp_annotations: {summary: "Clients of a gave up waiting for an engine. Raise their timeouts, or add a peer."}
      - {alertname: GuardedVllmCrashLoop, eval_time: 7m, exp_alerts: []}
      - {alertname: GuardedVllmDown, eval_time: 18m, exp_alerts: []}
      - {alertname: GuardedVllmDegraded, eval_time: 1h, exp_alerts: []}
      - alertname: GuardedVllmCrashLoop
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: vLLM on a keeps failing. Run `guarded-vllm incidents` there.}
      - alertname: GuardedVllmDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, job: guarded-vllm, severity: critical}
            exp_annotations: {summary: vLLM on a does not serve. Run `guarded-vllm status` there.}
      - alertname: GuardedVllmDegraded
        eval_time: 370m
        exp_alerts:
          - exp_labels: {instance: a, remedy: eager, costly: "true", severity: warning}
            exp_annotations: {summary: vLLM on a has run with eager for hours.}
      - {alertname: GuardedVllmWrongAnswers, eval_time: 4m, exp_alerts: []}
      - alertname: GuardedVllmWrongAnswers
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, verdict: wrong, severity: critical}
            exp_annotations: {summary: vLLM on a gives wrong answers. Run `guarded-vllm verify` there.}
