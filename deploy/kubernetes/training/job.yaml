apiVersion: batch/v1
kind: Job
metadata:
  name: mocodad-train
spec:
  completionMode: Indexed
  # These two and --nnodes are the number of machines.
  completions: 2
  parallelism: 2
  backoffLimit: 12
  template:
    metadata:
      labels: {app: mocodad-train}
    spec:
      subdomain: mocodad-train
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: mocodad:0.2.0
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=mocodad-train-0.mocodad-train
            - --master-port=29500
            - --no-python
            - mocodad
            - train
            - /files/footage
            - --output=/files/model.safetensors
            - --resume
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: OMP_NUM_THREADS, value: "2"}
          # For GPUs, add nvidia.com/gpu here, use a CUDA image, and set --nproc-per-node=gpu.
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /files}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: files
          persistentVolumeClaim: {claimName: mocodad-files}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: mocodad-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: mocodad-train}
---
# torchrun's ports have no authentication, so only the Job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mocodad-train
spec:
  podSelector:
    matchLabels: {app: mocodad-train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: mocodad-train}
