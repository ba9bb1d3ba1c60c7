# Gives each worker one NVIDIA GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --gpus=1}
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/args/-, value: --gpus=1}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "4", memory: 32Gi}
          limits: {memory: 32Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
