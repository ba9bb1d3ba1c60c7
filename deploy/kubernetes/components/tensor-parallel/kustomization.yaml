# Spreads each worker over the two GPUs of its pod. List it under an overlay from gpu/.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |-
      # Of two values for a flag, the later one holds.
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --tensor-parallel-size=2}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --gpus=2}
      # Each rank reserves this many of the pod's four cores.
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --threads=2}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/args/-, value: --gpus=2}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: "2"}
