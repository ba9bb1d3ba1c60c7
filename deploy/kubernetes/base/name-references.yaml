# Where names are used, so that a namePrefix or a nameSuffix reaches them all.
nameReference:
  - kind: RayCluster
    fieldSpecs:
      - {kind: Service, path: 'spec/selector/ray.io\/cluster'}
      - {kind: NetworkPolicy, path: 'spec/podSelector/matchLabels/ray.io\/cluster'}
      - {kind: NetworkPolicy, path: 'spec/ingress/from/podSelector/matchLabels/ray.io\/cluster'}
      - {kind: PodDisruptionBudget, path: 'spec/selector/matchLabels/ray.io\/cluster'}
      - {kind: PodMonitor, path: 'spec/selector/matchLabels/ray.io\/cluster'}
  - kind: Secret
    fieldSpecs:
      - {kind: RayCluster, path: spec/autoscalerOptions/env/valueFrom/secretKeyRef/name}
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/containers/env/valueFrom/secretKeyRef/name}
      - {kind: RayCluster, path: spec/workerGroupSpecs/template/spec/containers/env/valueFrom/secretKeyRef/name}
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/volumes/secret/secretName}
      - {kind: RayCluster, path: spec/workerGroupSpecs/template/spec/volumes/secret/secretName}
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/volumes/configMap/name}
  - kind: PersistentVolumeClaim
    fieldSpecs:
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/volumes/persistentVolumeClaim/claimName}
      - {kind: RayCluster, path: spec/workerGroupSpecs/template/spec/volumes/persistentVolumeClaim/claimName}
