apiVersion: apps/v1
kind: Deployment
metadata:
  name: mocodad
spec:
  selector:
    matchLabels: {app: mocodad}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: mocodad}
    spec:
      # The drain time, 5 s for streams, 10 s for requests, and some to spare.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      # The Service would otherwise set MOCODAD_PORT to an address.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: mocodad}
      containers:
        - name: mocodad
          image: mocodad:0.2.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: MOCODAD_WORKERS, value: "2"}
            - name: MOCODAD_TOKEN
              valueFrom:
                secretKeyRef: {name: mocodad, key: token}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: mocodad, key: redis-password}
            - {name: MOCODAD_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@mocodad-redis:6379/0"}
            - {name: MOCODAD_DRAIN_SECONDS, value: "10"}
            - {name: OMP_NUM_THREADS, value: "2"}
            # The image's own cache of compiled code is on the read-only root.
            - {name: NUMBA_CACHE_DIR, value: /tmp/numba}
          envFrom:
            # Any other MOCODAD_* variables, such as the receivers of alerts.
            - secretRef: {name: mocodad-settings, optional: true}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 2Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: mocodad
spec:
  selector: {app: mocodad}
  ports:
    - {name: http, port: 8000, targetPort: http}
