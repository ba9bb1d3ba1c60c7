apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: dynamo-mm
spec:
  selector:
    matchLabels: {ray.io/cluster: dynamo-mm, ray.io/group: frontends}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
