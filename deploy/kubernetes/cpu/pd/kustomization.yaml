# Prefill workers, which also encode, and decode workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --prefill=1}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --decode=1}
      - {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 2}
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 2}
  - target: {kind: PodDisruptionBudget, name: dynamo-mm-workers}
    patch: |-
      - {op: replace, path: /spec/minAvailable, value: 1}
