# An engine with a native sidecar (Kubernetes 1.29 or later). It needs the secret that is described
# in server.yaml, and a namespace whose Pod Security level is "privileged", because of SYS_PTRACE.
# docs/guides/kubernetes.md explains each privilege, and how to do without it.
apiVersion: v1
kind: Pod
metadata:
  name: chat
  labels: {app: chat, enginewatch/sidecar: "true"}
spec:
  # The sidecar sees the engine's processes. It sees its connections because a pod has one network.
  shareProcessNamespace: true
  # To see GPUs, the sidecar must run under NVIDIA's runtime. Set this unless that is the default.
  # runtimeClassName: nvidia
  automountServiceAccountToken: false
  # Otherwise, a service named enginewatch or vllm would set variables that those programs read.
  enableServiceLinks: false
  initContainers:
    - name: enginewatch
      image: enginewatch
      imagePullPolicy: IfNotPresent
      restartPolicy: Always
      args:
        - run
        - --log=/var/log/engine/engine.log
        - --id=$(POD_NAME)
        - --label=node=$(NODE_NAME)
        - --engine-url=http://127.0.0.1:8000
        - --control-url=http://enginewatch:9470
        - --listen=0.0.0.0:9477
        - --advertise-url=http://$(POD_IP):9477
      env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: ENGINEWATCH_TOKEN, valueFrom: {secretKeyRef: {name: enginewatch, key: token}}}
        # This shows the node's GPUs to NVML without taking one. The engine's own environment then
        # tells which of them it has.
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      ports:
        - {name: enginewatch, containerPort: 9477}
      # There is no startup or readiness probe, so that the engine never waits for its sidecar.
      livenessProbe:
        httpGet: {path: /healthz, port: 9477}
        initialDelaySeconds: 30
      resources:
        # There is no CPU limit, because throttling would distort calibration's timings.
        requests: {cpu: 50m, memory: 96Mi}
        limits: {memory: 512Mi}
      securityContext:
        # SYS_PTRACE lets it read the sockets, the environment and the stacks of this pod's
        # processes. Kubernetes gives added capabilities only to root. If the engine does not run
        # as root, add DAC_READ_SEARCH too.
        runAsUser: 0
        runAsGroup: 0
        capabilities: {drop: [ALL], add: [SYS_PTRACE]}
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: logs, mountPath: /var/log/engine, readOnly: true}
        - {name: state, mountPath: /var/lib/enginewatch}
  containers:
    - name: engine
      image: vllm/vllm-openai
      # The script copies the engine's output to the container's log and to a file, which is rotated
      # every 500,000 lines. A full disk ends the file copy, not the engine. A container ends with its
      # first process, so the script waits for the engine's last lines before it exits.
      command:
        - bash
        - -c
        - |
          exec 4>&1 3> >(tee -p /dev/fd/5 5>&1 >&4 | split -l 500000 --filter \
            'cd /var/log/engine && { mv -f engine.log engine.log.1 2>/dev/null; cat > engine.log; }')
          copier=$!
          trap '[ "$engine" ] || exit 143; kill -TERM $engine 2>/dev/null' TERM INT
          "$@" >&3 2>&3 3>&- 4>&- &
          engine=$!
          exec 3>&-
          while kill -0 $engine 2>/dev/null; do wait $engine; done
          wait $engine
          status=$?
          timeout 5 tail --pid=$copier --sleep-interval=0.05 -f /dev/null
          exit $status
        - copy-output
      args: [vllm, serve, $(MODEL), --port, "8000"]
      env:
        - {name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
        - {name: VLLM_NO_USAGE_STATS, value: "1"}
      ports:
        - {name: http, containerPort: 8000}
      readinessProbe:
        httpGet: {path: /health, port: 8000}
        # To hold traffic back until calibration has ended, and during a stall, probe the sidecar
        # instead. A dead sidecar then makes the pod unready.
        # httpGet: {path: /readyz, port: 9477}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: logs, mountPath: /var/log/engine}
  volumes:
    - {name: logs, emptyDir: {}}
    - {name: state, emptyDir: {}}
