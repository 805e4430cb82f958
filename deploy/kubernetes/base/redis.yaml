# One Redis. For more cameras than it holds, set MOCODAD_REDIS_URL to any node of a cluster.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mocodad-redis
spec:
  serviceName: mocodad-redis
  selector:
    matchLabels: {app: mocodad-redis}
  template:
    metadata:
      labels: {app: mocodad-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          args: [--appendonly, "yes", --save, "", --maxmemory, 3gb, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: mocodad, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mocodad-redis
spec:
  selector: {app: mocodad-redis}
  ports:
    - {name: redis, port: 6379}
