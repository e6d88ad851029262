# Scales the engine's Deployment to the number of workers that the control server asks for.
# docs/guides/routing.md explains it. The Secret's key must hold the server's read token.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: enginewatch
spec:
  secretTargetRef:
    - {parameter: token, name: enginewatch, key: read-token}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef:
    name: chat
  # With no worker there would be no sidecar to see the demand.
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: metrics-api
      # The value is divided by the target of 1, so it is the number of replicas.
      metricType: AverageValue
      metadata:
        url: http://enginewatch.default.svc:9470/api/v1/scale?model=chat
        valueLocation: workers_needed
        targetValue: "1"
        authMode: bearer
      authenticationRef:
        name: enginewatch
