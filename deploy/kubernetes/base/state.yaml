# What outlives a restart. Only the head mounts it. Keep it above --state-size-gb, which is 20.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dynamo-mm-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 25Gi
