apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: mocodad
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: mocodad}
  minReplicas: 2
  maxReplicas: 20
  # Cameras stay where they are, so a new replica takes only new and refused ones.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 50}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mocodad
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: mocodad}
