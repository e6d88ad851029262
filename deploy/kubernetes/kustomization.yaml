# A base for your own overlay. docs/guides/kubernetes.md has an example.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - engine-pod.yaml
  - daemonset.yaml
  - monitoring/pod-monitors.yaml
  - monitoring/alert-rules.yaml
patches:
  # An engine that had a sidecar in its pod and another on its node would be counted twice, so the
  # DaemonSet runs only on the nodes that you label.
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {enginewatch/watch-node: "true"}
