# Every pod mounts it, so a model is downloaded once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dynamo-mm-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
