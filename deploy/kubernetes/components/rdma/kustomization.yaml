# Gives each worker an RDMA device and locked memory. List it after the gpu component.
# An added capability reaches only root, so the namespace needs the privileged pod security level.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |-
      # The name that NVIDIA's network operator gives its shared device. Yours may differ.
      - {op: add, path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a, value: "1"}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext
        value:
          runAsNonRoot: false
          runAsUser: 0
          allowPrivilegeEscalation: false
          # The second lets it use the files that the other pods' user puts in the model cache.
          capabilities: {drop: [ALL], add: [IPC_LOCK, DAC_OVERRIDE]}
