apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: bulkhead
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bulkhead}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: bulkhead-picker
    port: {number: 9002}
    # Any replica can serve any request, so the gateway may choose while the picker is down.
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: bulkhead
spec:
  # Your Gateway. Its class must implement the Inference Extension.
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/completions}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: bulkhead}
      # No limit: a request may wait for a download, and then stream for minutes.
      timeouts: {request: 0s}
    # The picker refuses a body that it cannot parse, so TGI's routes and managing go round it.
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {name: bulkhead, port: 8080}
      timeouts: {request: 0s}
