# For the Prometheus Operator. The alert rules expect these values of `job`, and the label `worker`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginewatch
spec:
  selector:
    matchLabels: {enginewatch/sidecar: "true"}
  podMetricsEndpoints:
    - port: enginewatch
      relabelings:
        - {targetLabel: job, replacement: enginewatch}
        # The sidecar's --id is its pod's name.
        - {targetLabel: worker, sourceLabels: [__meta_kubernetes_pod_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginewatch-node
spec:
  selector:
    matchLabels: {app: enginewatch-node}
  podMetricsEndpoints:
    - port: enginewatch
      # Each engine's series have a `worker` of their own. The node's name is for the others.
      honorLabels: true
      relabelings:
        - {targetLabel: job, replacement: enginewatch}
        - {targetLabel: worker, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginewatch-server
spec:
  selector:
    matchLabels: {app: enginewatch}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: enginewatch, key: read-token}
      relabelings:
        - {targetLabel: job, replacement: enginewatch-server}
