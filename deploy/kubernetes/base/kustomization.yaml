# What every topology shares. Apply one of the folders under cpu/ or gpu/, not this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - disruption-budget.yaml
  - model-cache.yaml
  - network-policy.yaml
  - ray-cluster.yaml
  - service.yaml
  - secret.yaml
  - state.yaml
configurations:
  - name-references.yaml
