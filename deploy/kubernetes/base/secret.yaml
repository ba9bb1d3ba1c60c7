# Never applied: you create the secret. It stands here so that references to it take your prefix.
apiVersion: v1
kind: Secret
metadata:
  name: dynamo-mm
  annotations:
    config.kubernetes.io/local-config: "true"
