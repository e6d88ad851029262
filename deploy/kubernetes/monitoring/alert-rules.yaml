# `make docs` generates this file from deploy/prometheus/rules.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: enginewatch
spec:
  groups:
    - name: enginewatch
      rules:
        # Without the state's label, so that a crash loop is one alert.
        - alert: EngineDown
          expr: sum without (state) (enginewatch_health{state=~"failed|crash_looping|stalled|stuck|unreachable"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.worker }} is not serving. Its page on the dashboard has the cause."

        - alert: SidecarDown
          expr: up{job="enginewatch"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The sidecar of {{ $labels.worker }} does not answer. Its engine may be fine."

        - alert: ControlServerDown
          expr: up{job="enginewatch-server"} == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The control server does not answer, so it sends no alerts.

        - alert: LogNotUnderstood
          expr: enginewatch_health{state="blind"} == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The log of {{ $labels.worker }} is in no known format."

        - alert: EngineDegraded
          expr: sum without (state) (enginewatch_health{state="degraded"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.worker }} misses a latency or error limit. Its page on the dashboard says why."

        # These findings are problems of the worker. The others describe its traffic.
        - alert: EngineFinding
          expr: enginewatch_finding{id=~"kv_cache_full|engine_slower|cpu_contention|gpu_throttled|changed_at_restart|model_reloads"} == 1
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.worker }} has the finding {{ $labels.id }}. Its page on the dashboard says what to try."

        # The second half is for sidecars that do not export the ratio.
        - alert: RequestsFailing
          expr: >-
            enginewatch_recent_error_ratio > 0.05
            or (
              sum without (kind) (rate(enginewatch_errors_total{kind!~"invalid_request|cancelled"}[5m]))
              > 0.05 * rate(enginewatch_requests_total[5m])
              unless enginewatch_recent_error_ratio
            )
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.worker }} fails more than 5% of its requests."

        - alert: RequestsPreempted
          expr: rate(enginewatch_preemptions_total[5m]) > 0.05 * rate(enginewatch_requests_total[5m])
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.worker }} preempts more than 5% of its requests, because its KV cache is full."

        - alert: SlowerThanItsTwins
          expr: max by (worker) (enginewatch_fleet_twin_ratio) < 0.8
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.worker }} gives {{ $value | humanizePercentage }} of its twins' throughput."

        - alert: ModelNeedsMoreWorkers
          expr: max by (model) (enginewatch_fleet_needed_workers - enginewatch_fleet_serving_workers) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model }} needs {{ $value }} more workers."

        - alert: GpuFault
          expr: enginewatch_gpu_fault == 1 or delta(enginewatch_gpu_ecc_uncorrected_errors[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.gpu }} on {{ $labels.worker }} has a hardware fault or a memory error."

    # The control server's own alert on the error budget follows the same rule.
    - name: enginewatch-slo
      rules:
        - record: model:enginewatch_bad_ratio:rate5m
          expr: >-
            sum by (model) (rate(enginewatch_slo_bad_requests_total[5m]))
            / sum by (model) (rate(enginewatch_slo_requests_total[5m]))

        - record: model:enginewatch_bad_ratio:rate1h
          expr: >-
            sum by (model) (rate(enginewatch_slo_bad_requests_total[1h]))
            / sum by (model) (rate(enginewatch_slo_requests_total[1h]))

        # At 14.4 times the allowed rate, an hour spends 2% of the budget of 30 days. The objective
        # is the control server's. Without a server, write yours in the place of 0.99.
        - record: fleet:enginewatch_bad_ratio:threshold
          expr: clamp_max(14.4 * (1 - (max(last_over_time(enginewatch_fleet_objective[1h])) or vector(0.99))), 0.9)

        - alert: ErrorBudgetBurn
          expr: >-
            model:enginewatch_bad_ratio:rate1h > scalar(fleet:enginewatch_bad_ratio:threshold)
            and model:enginewatch_bad_ratio:rate5m > scalar(fleet:enginewatch_bad_ratio:threshold)
            and sum by (model) (increase(enginewatch_slo_bad_requests_total[1h])) >= 5
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} in the last hour failed or were late."
