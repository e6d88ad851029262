rule_files: [../../deploy/prometheus/rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'enginewatch_health{worker="a",state="failed"}', values: "1 0 1 0 0"}
      - {series: 'enginewatch_health{worker="a",state="crash_looping"}', values: "0 1 0 0 0"}
      - {series: 'enginewatch_health{worker="idle",state="ok"}', values: "1x20"}
      - {series: 'enginewatch_requests_total{worker="idle"}', values: "0x20"}
      - {series: 'enginewatch_errors_total{worker="idle",kind="timeout"}', values: "0x20"}
      - {series: 'enginewatch_requests_total{worker="a"}', values: "0+100x20"}
      - {series: 'enginewatch_errors_total{worker="a",kind="timeout"}', values: "0+10x20"}
      - {series: 'enginewatch_requests_total{worker="b"}', values: "0+100x20"}
      - {series: 'enginewatch_errors_total{worker="b",kind="invalid_request"}', values: "0+90x20"}
      - {series: 'enginewatch_health{worker="c",state="degraded"}', values: "1x20"}
      - {series: 'enginewatch_health{worker="idle",state="degraded"}', values: "0x20"}
      - {series: 'enginewatch_finding{worker="c",id="kv_cache_full"}', values: "1x20"}
      - {series: 'enginewatch_finding{worker="c",id="more_traffic"}', values: "1x20"}
      - {series: 'enginewatch_finding{worker="idle",id="kv_cache_full"}', values: "0x20"}
      - {series: 'enginewatch_recent_error_ratio{worker="c"}', values: "0.3x20"}
      - {series: 'enginewatch_recent_error_ratio{worker="b"}', values: "0x20"}
      - {series: 'enginewatch_requests_total{worker="c"}', values: "0+100x20"}
      - {series: 'enginewatch_preemptions_total{worker="c"}', values: "0+20x20"}
      - {series: 'enginewatch_preemptions_total{worker="b"}', values: "0+1x20"}
    alert_rule_test:
      - eval_time: 20m
        alertname: EngineDegraded
        exp_alerts:
          - exp_labels: {worker: c, severity: warning}
            exp_annotations: {summary: c misses a latency or error limit. Its page on the dashboard says why.}
      - eval_time: 20m
        alertname: EngineFinding
        exp_alerts:
          - exp_labels: {worker: c, id: kv_cache_full, severity: info}
            exp_annotations: {summary: c has the finding kv_cache_full. Its page on the dashboard says what to try.}
      - eval_time: 20m
        alertname: RequestsPreempted
        exp_alerts:
          - exp_labels: {worker: c, severity: warning}
            exp_annotations: {summary: "c preempts more than 5% of its requests, because its KV cache is full."}
      - eval_time: 2m
        alertname: EngineDown
        exp_alerts:
          - exp_labels: {worker: a, severity: critical}
            exp_annotations: {summary: a is not serving. Its page on the dashboard has the cause.}
      - {eval_time: 4m, alertname: EngineDown}
      - eval_time: 20m
        alertname: RequestsFailing
        exp_alerts:
          - exp_labels: {worker: a, severity: warning}
            exp_annotations: {summary: a fails more than 5% of its requests.}
          - exp_labels: {worker: c, severity: warning}
            exp_annotations: {summary: c fails more than 5% of its requests.}

  # 100 requests a minute. The default objective of 0.99 alerts above 14.4% in both windows.
  - interval: 1m
    input_series:
      - {series: 'enginewatch_slo_requests_total{worker="a",model="burning"}', values: "0+50x120"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="a",model="burning"}', values: "0+20x70 1400x49"}
      - {series: 'enginewatch_slo_requests_total{worker="b",model="burning"}', values: "0+50x120"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="b",model="burning"}', values: "0x120"}
      - {series: 'enginewatch_slo_requests_total{worker="c",model="spike"}', values: "0+100x120"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="c",model="spike"}', values: "0x65 100+100x4 500x50"}
      - {series: 'enginewatch_slo_requests_total{worker="d",model="steady"}', values: "0+100x120"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="d",model="steady"}', values: "0+10x120"}
      - {series: 'enginewatch_slo_requests_total{worker="e",model="quiet"}', values: "0x66 1+1x2 3x51"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="e",model="quiet"}', values: "0x66 1+1x2 3x51"}
      - {series: 'enginewatch_slo_requests_total{worker="f",model="idle"}', values: "0x120"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="f",model="idle"}', values: "0x120"}
    alert_rule_test:
      - eval_time: 70m
        alertname: ErrorBudgetBurn
        exp_alerts:
          - exp_labels: {model: burning, severity: critical}
            exp_annotations: {summary: 20% of the requests to burning in the last hour failed or were late.}
      # The last hour is still above the threshold, and the last five minutes are not.
      - eval_time: 76m
        alertname: ErrorBudgetBurn
        exp_alerts: []

  - interval: 1m
    input_series:
      - {series: 'enginewatch_fleet_objective', values: "0.999x70"}
      - {series: 'enginewatch_slo_requests_total{worker="a",model="strict"}', values: "0+100x70"}
      - {series: 'enginewatch_slo_bad_requests_total{worker="a",model="strict"}', values: "0+2x70"}
    alert_rule_test:
      - eval_time: 70m
        alertname: ErrorBudgetBurn
        exp_alerts:
          - exp_labels: {model: strict, severity: critical}
            exp_annotations: {summary: 2% of the requests to strict in the last hour failed or were late.}
