# llm-d's endpoint picker, which the gateway asks where to send each request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead-picker
spec:
  # One, since what it knows of prefixes is in its memory.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead-picker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bulkhead-picker}
    spec:
      serviceAccountName: bulkhead-picker
      # Replies pass through it, so it gets as long as a replica does.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
          args:
            - --pool-name=bulkhead
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/etc/picker/picker-config.yaml
            - --tracing=false
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 9002}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: inference-extension}
            initialDelaySeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/picker, readOnly: true}
      volumes:
        - name: config
          configMap: {name: bulkhead-picker}
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead-picker
spec:
  selector: {app.kubernetes.io/name: bulkhead-picker}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bulkhead-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bulkhead-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bulkhead-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bulkhead-picker}
subjects:
  - {kind: ServiceAccount, name: bulkhead-picker}
