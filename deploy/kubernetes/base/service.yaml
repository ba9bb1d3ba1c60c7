apiVersion: v1
kind: Service
metadata:
  name: dynamo-mm
spec:
  selector:
    ray.io/cluster: dynamo-mm
    ray.io/group: frontends
  ports:
    - {name: http, port: 8000, targetPort: http}
