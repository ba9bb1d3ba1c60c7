# Prefill and decode workers on different kinds of GPU. Put your own nodes' labels in the selectors.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../pd
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 1}
      # The first group prefills, and this copy of it decodes.
      - {op: copy, from: /spec/workerGroupSpecs/0, path: /spec/workerGroupSpecs/-}
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: "--labels=prefill:stage=prefill"}
      - {op: add, path: /spec/workerGroupSpecs/0/labels/stage, value: prefill}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/args/-, value: --labels=stage=prefill}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/nodeSelector, value: {nvidia.com/gpu.product: NVIDIA-L40S}}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: "--labels=decode:stage=decode"}
      - {op: replace, path: /spec/workerGroupSpecs/2/groupName, value: decoders}
      - {op: add, path: /spec/workerGroupSpecs/2/labels/stage, value: decode}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/containers/0/args/-, value: --labels=stage=decode}
      - {op: add, path: /spec/workerGroupSpecs/2/template/spec/nodeSelector, value: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
  - target: {kind: PodDisruptionBudget, name: dynamo-mm-workers}
    patch: |-
      - {op: remove, path: /spec/selector/matchLabels/ray.io~1group}
      - {op: add, path: /spec/selector/matchExpressions, value: [{key: ray.io/group, operator: In, values: [workers, decoders]}]}
