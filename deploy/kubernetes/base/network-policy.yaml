# NIXL has no authentication, so the pods' other ports are open only to each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dynamo-mm-private
spec:
  podSelector:
    matchLabels: {ray.io/cluster: dynamo-mm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: dynamo-mm}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dynamo-mm-api
spec:
  podSelector:
    matchLabels: {ray.io/cluster: dynamo-mm, ray.io/group: frontends}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8000}
