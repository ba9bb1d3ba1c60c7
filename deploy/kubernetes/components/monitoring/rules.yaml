# The rules of deploy/monitoring/alerts.yaml, which kustomize cannot include. A test keeps them equal.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: dynamo-mm
spec:
  groups:
    - name: dynamo-mm
      rules:
        - alert: DynamoMmCannotServe
          expr: max by (job, model) (dynamo_frontend_ready) == 0 or absent(dynamo_frontend_ready)
          for: 2m
          labels: {severity: critical}
          annotations: {summary: No frontend can serve a request.}
        - alert: DynamoMmWorkerIsDown
          expr: max by (job, worker) (dynamo_worker_state{state="ready"}) == 0
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.worker }} has not been ready for 15 minutes."}
        - alert: DynamoMmRequestsFail
          expr: >
            sum by (job, model) (rate(dynamo_frontend_requests_total{error_type="internal"}[5m]))
            / sum by (job, model) (rate(dynamo_frontend_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations: {summary: Over 1% of requests fail through the server's fault.}
        - alert: DynamoMmIsOverloaded
          expr: sum by (job, model) (rate(dynamo_frontend_model_rejection_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: Requests get 429 or 503. Add workers.}
        - alert: DynamoMmFirstTokensAreSlow
          expr: >
            histogram_quantile(0.95,
            sum by (job, model, le) (rate(dynamo_frontend_time_to_first_token_seconds_bucket[5m]))) > 5
          for: 15m
          labels: {severity: warning}
          annotations: {summary: One request in 20 waits over 5 s for its first token.}
        - alert: DynamoMmKvPoolIsTooSmall
          expr: max by (job, worker) (rate(dynamo_worker_preemptions_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.worker }} keeps preempting requests."}
        - alert: DynamoMmTransfersFail
          expr: max by (job, worker) (rate(dynamo_worker_failed_reads_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.worker }} cannot read from its peers."}
