# Each worker encodes, prefills and decodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --workers=1}
      - {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 1}
