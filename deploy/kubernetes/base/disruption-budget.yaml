# A RayCluster has no scale subresource, so only a whole minAvailable works.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dynamo-mm-frontends
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dynamo-mm, ray.io/group: frontends}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dynamo-mm-workers
spec:
  # One fewer than the workers, so that they leave one at a time.
  minAvailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dynamo-mm, ray.io/group: workers}
