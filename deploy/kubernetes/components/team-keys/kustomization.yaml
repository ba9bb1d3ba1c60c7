# Takes a file of keys in place of the one API key. It is the entry keys.yaml of the secret.
# Frontends follow the file, so an edit of the secret needs no restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/args/-, value: --api-keys=/etc/keys/keys.yaml}
      - {op: test, path: /spec/headGroupSpec/template/spec/containers/0/env/3/name, value: DYNAMO_MM_API_KEY}
      - {op: remove, path: /spec/headGroupSpec/template/spec/containers/0/env/3}
      - {op: add, path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts/-, value: &mount {name: keys, mountPath: /etc/keys, readOnly: true}}
      - op: add
        path: /spec/headGroupSpec/template/spec/volumes/-
        value: &volume
          name: keys
          secret: {secretName: dynamo-mm, items: [{key: keys.yaml, path: keys.yaml}]}
      - {op: test, path: /spec/workerGroupSpecs/1/groupName, value: frontends}
      - {op: add, path: /spec/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-, value: *mount}
      - {op: add, path: /spec/workerGroupSpecs/1/template/spec/volumes/-, value: *volume}
