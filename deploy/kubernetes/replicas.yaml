apiVersion: apps/v1
kind: Deployment
metadata:
  name: bulkhead
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bulkhead}
    spec:
      # Or the Service below would set BULKHEAD_PORT to a URL, which is ignored with a warning.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bulkhead
          image: bulkhead
          args: [serve, --config, /etc/bulkhead/bulkhead.toml]
          env:
            - name: BULKHEAD_LOG_FORMAT
              value: json
            - name: BULKHEAD_API_KEY
              valueFrom:
                secretKeyRef: {name: bulkhead-keys, key: api-key}
            - name: BULKHEAD_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: bulkhead-keys, key: admin-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: bulkhead-keys, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          # It starts a compute thread for each core of the limit.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # The port opens once the default model is downloaded and loaded. This allows half an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # SIGTERM closes the port, so the gateway must first have heard that the pod is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/bulkhead, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: cache, mountPath: /cache}
            - {name: uploads, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: bulkhead}
        - name: data
          persistentVolumeClaim: {claimName: bulkhead-data}
        - name: cache
          emptyDir: {}
        - name: uploads
          emptyDir: {}
---
# Registrations, plugins and downloaded checkpoints. Its file locks must work between nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bulkhead-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: bulkhead
spec:
  selector: {app.kubernetes.io/name: bulkhead}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bulkhead
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead}
