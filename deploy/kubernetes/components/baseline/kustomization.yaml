# For a namespace whose Pod Security level is "baseline", which allows neither SYS_PTRACE nor the
# DaemonSet. A process may still look at another of the same user that has no more capabilities, so
# the engine drops its own. Its Python stacks then need kernel.yama.ptrace_scope=0 on the node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Pod, labelSelector: enginewatch/sidecar=true}
    patch: |
      - op: remove
        path: /spec/initContainers/0/securityContext/capabilities/add
      - op: add
        path: /spec/containers/0/securityContext
        value: {runAsUser: 0, runAsGroup: 0, capabilities: {drop: [ALL]}}
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: enginewatch-node}
