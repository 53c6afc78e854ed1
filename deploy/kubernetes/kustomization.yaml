apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - replicas.yaml
  - picker.yaml
  - route.yaml
images:
  # Set newName to where you pushed the image that deploy/Dockerfile builds.
  - name: bulkhead
    newName: bulkhead
    newTag: 0.1.0
# A generated name changes with the file, so an edit rolls the pods.
configMapGenerator:
  - name: bulkhead
    files: [bulkhead.toml]
  - name: bulkhead-picker
    files: [picker-config.yaml]
