# A GPU for each replica. The image must be built with a CUDA torch, as docker-compose.gpu.yml does.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  # A replica with no GPU would wait for ever, so their number is fixed.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: mocodad
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: mocodad
      spec:
        # At most as many as there are GPUs.
        replicas: 1
        # An old replica frees its GPU before the new one starts.
        strategy:
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: mocodad
                # In place of the CPU image, whatever ../base has named that.
                image: mocodad:0.2.0-cuda
                env:
                  - {name: MOCODAD_DEVICE, value: cuda}
                resources:
                  requests: {memory: 4Gi}
                  limits: {memory: 8Gi, nvidia.com/gpu: 1}
