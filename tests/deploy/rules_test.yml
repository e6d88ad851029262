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
    alert_rule_test:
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
            exp_annotations: {summary: a has more than one error for each 20 requests that it serves.}
