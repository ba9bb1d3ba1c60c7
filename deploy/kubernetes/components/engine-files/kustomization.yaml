# Gives all workers the engine file beside this one. Only the head reads it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  # Its name ends in a hash of its content, so an edit restarts the deployment.
  - name: dynamo-mm-engine
    files: [engine.yaml]
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --extra-engine-args=/etc/engine/engine.yaml}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/-, value: {name: engine, mountPath: /etc/engine, readOnly: true}}
      - {op: add, path: /spec/headGroupSpec/template/spec/volumes/-, value: {name: engine, configMap: {name: dynamo-mm-engine}}}
