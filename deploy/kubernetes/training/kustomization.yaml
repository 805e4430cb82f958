# It needs the claim `mocodad-files`, which many pods can mount, with normal footage in footage/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
