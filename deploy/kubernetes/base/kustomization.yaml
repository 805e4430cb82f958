# It needs the Secret `mocodad`, and an image that the cluster can pull: see docs/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - mocodad.yaml
  - autoscaling.yaml
  - redis.yaml
