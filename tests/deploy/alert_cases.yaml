# For `promtool test rules`. All is well for ten minutes, and then it is not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'dynamo_frontend_ready{job="j",model="m"}', values: 1x10 0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmCannotServe}
      - eval_time: 38m
        alertname: DynamoMmCannotServe
        exp_alerts:
          - exp_labels: {job: j, model: m, severity: critical}
            exp_annotations: {summary: "No frontend can serve a request."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_worker_state{job="j",worker="decode-0",state="ready"}', values: 1x10 0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmWorkerIsDown}
      - eval_time: 38m
        alertname: DynamoMmWorkerIsDown
        exp_alerts:
          - exp_labels: {job: j, worker: decode-0, severity: warning}
            exp_annotations: {summary: "decode-0 has not been ready for 15 minutes."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_frontend_requests_total{job="j",model="m",error_type=""}', values: 0+600x41}
      - {series: 'dynamo_frontend_requests_total{job="j",model="m",error_type="internal"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmRequestsFail}
      - eval_time: 38m
        alertname: DynamoMmRequestsFail
        exp_alerts:
          - exp_labels: {job: j, model: m, severity: critical}
            exp_annotations: {summary: "Over 1% of requests fail through the server's fault."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_frontend_model_rejection_total{job="j",model="m"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmIsOverloaded}
      - eval_time: 38m
        alertname: DynamoMmIsOverloaded
        exp_alerts:
          - exp_labels: {job: j, model: m, severity: warning}
            exp_annotations: {summary: "Requests get 429 or 503. Add workers."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_frontend_time_to_first_token_seconds_bucket{job="j",model="m",le="1"}', values: 0+60x10 600x30}
      - {series: 'dynamo_frontend_time_to_first_token_seconds_bucket{job="j",model="m",le="10"}', values: 0+60x41}
      - {series: 'dynamo_frontend_time_to_first_token_seconds_bucket{job="j",model="m",le="+Inf"}', values: 0+60x41}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmFirstTokensAreSlow}
      - eval_time: 38m
        alertname: DynamoMmFirstTokensAreSlow
        exp_alerts:
          - exp_labels: {job: j, model: m, severity: warning}
            exp_annotations: {summary: "One request in 20 waits over 5 s for its first token."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_worker_preemptions_total{job="j",worker="decode-0"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmKvPoolIsTooSmall}
      - eval_time: 38m
        alertname: DynamoMmKvPoolIsTooSmall
        exp_alerts:
          - exp_labels: {job: j, worker: decode-0, severity: warning}
            exp_annotations: {summary: "decode-0 keeps preempting requests."}
  - interval: 1m
    input_series:
      - {series: 'dynamo_worker_failed_reads_total{job="j",worker="decode-0"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: DynamoMmTransfersFail}
      - eval_time: 38m
        alertname: DynamoMmTransfersFail
        exp_alerts:
          - exp_labels: {job: j, worker: decode-0, severity: warning}
            exp_annotations: {summary: "decode-0 cannot read from its peers."}
