# Prometheus alerting rules. They do not depend on the job name.
groups:
  - name: convserve
    rules:
      - alert: ConvserveDown
        expr: absent(convserve_model_version)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica can be scraped.
      - alert: ConvserveFailsRequests
        expr: >
          sum(rate(convserve_requests_total{status=~"5..", route=~"/classify/.*|.*/infer"}[5m]))
          / sum(rate(convserve_requests_total{route=~"/classify/.*|.*/infer"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of classifications fail or are shed. For 503s, add replicas.
      - alert: ConvserveSlow
        expr: >
          histogram_quantile(0.99, sum by (le, route)
            (rate(convserve_request_seconds_bucket{route=~"/classify/.*|.*/infer"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 latency of {{ $labels.route }} exceeds 0.5 s."
      - alert: ConvserveRefusedVersion
        # The `unless` clause detects the first failure, before which the series does not exist.
        expr: >
          increase(convserve_reload_failures_total[15m]) > 0
          or (convserve_reload_failures_total unless convserve_reload_failures_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} failed to load. See the log for the cause."
      - alert: ConvserveVersionsDiffer
        expr: max by (model) (convserve_model_version) != min by (model) (convserve_model_version)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replicas serve different versions of {{ $labels.model }}."
      - alert: ConvserveDropsLogLines
        expr: increase(convserve_dropped_log_lines_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The consumer of a replica's standard output is too slow.
      - alert: ConvserveOftenUncertain
        expr: >
          sum by (model) (rate(convserve_uncertain_total[30m]))
          / sum by (model) (rate(convserve_predictions_total[30m])) > 0.4
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Over 40% of the predictions of {{ $labels.model }} are uncertain. Check for data drift."
