# Serves the checkpoint that the training Job writes, in place of the starter.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: mocodad
      spec:
        template:
          spec:
            containers:
              - name: mocodad
                env:
                  - {name: MOCODAD_CHECKPOINT, value: /files/model.safetensors}
                volumeMounts:
                  - {name: files, mountPath: /files, readOnly: true}
            volumes:
              - name: files
                persistentVolumeClaim: {claimName: mocodad-files, readOnly: true}
