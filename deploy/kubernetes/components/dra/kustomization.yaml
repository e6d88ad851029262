# With Dynamic Resource Allocation (Kubernetes 1.34 or later, and NVIDIA's DRA driver), the engine
# and the sidecar share one claim. The sidecar then gets the engine's GPU and no other.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - patch: |
      apiVersion: v1
      kind: Pod
      metadata: {name: chat}
      spec:
        resourceClaims:
          - {name: gpu, resourceClaimTemplateName: one-gpu}
        initContainers:
          - name: enginewatch
            env:
              - {name: NVIDIA_VISIBLE_DEVICES, $patch: delete}
            resources:
              claims: [{name: gpu}]
        containers:
          - name: engine
            resources:
              limits: null
              claims: [{name: gpu}]
