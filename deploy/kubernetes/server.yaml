# Two replicas of the control server, which share your PostgreSQL database. Create the secret first:
#   kubectl create secret generic enginewatch --from-literal=db=postgresql://USER:PASSWORD@HOST/NAME \
#     --from-literal=token=$(openssl rand -hex 24) --from-literal=admin-token=$(openssl rand -hex 24) \
#     --from-literal=read-token=$(openssl rand -hex 24)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginewatch
spec:
  replicas: 2
  selector:
    matchLabels: {app: enginewatch}
  template:
    metadata:
      labels: {app: enginewatch}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: server
          image: enginewatch
          imagePullPolicy: IfNotPresent
          args: [server, --listen=0.0.0.0:9470]
          env:
            - {name: ENGINEWATCH_SERVER_DB, valueFrom: {secretKeyRef: {name: enginewatch, key: db}}}
            - {name: ENGINEWATCH_TOKEN, valueFrom: {secretKeyRef: {name: enginewatch, key: token}}}
            - name: ENGINEWATCH_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: enginewatch, key: admin-token}}
            # For Prometheus and KEDA.
            - name: ENGINEWATCH_READ_TOKEN
              valueFrom: {secretKeyRef: {name: enginewatch, key: read-token, optional: true}}
          ports:
            - {name: http, containerPort: 9470}
          readinessProbe:
            httpGet: {path: /healthz, port: 9470}
          livenessProbe:
            httpGet: {path: /healthz, port: 9470}
            initialDelaySeconds: 60
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: enginewatch
spec:
  selector: {app: enginewatch}
  ports:
    - {name: http, port: 9470}
