# One model on one GPU. See docs/operations.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: autodeploy
data:
  deploy.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    server:
      host: 0.0.0.0
      port: 8000
      shutdown_timeout: 300
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: autodeploy-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: autodeploy
spec:
  replicas: 1
  strategy: {type: Recreate}  # The old pod must give up its GPU and its volume first.
  selector:
    matchLabels: {app: autodeploy}
  template:
    metadata:
      labels: {app: autodeploy}
    spec:
      terminationGracePeriodSeconds: 320  # More than the preStop pause and shutdown_timeout together.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: autodeploy
          image: autodeploy:0.1.0  # Put the name that you pushed it under.
          args: [serve, --config, /etc/autodeploy/deploy.yaml, --log-format, json]
          env:
            - name: AUTODEPLOY_API_KEY
              valueFrom:
                secretKeyRef: {name: autodeploy, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: autodeploy, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # /live answers while the model loads, so this only waits for the port to open.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # The Service stops sending requests before the port closes.
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/autodeploy}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}  # NCCL needs it when world_size is above 1.
      volumes:
        - name: settings
          configMap: {name: autodeploy}
        - name: cache
          persistentVolumeClaim: {claimName: autodeploy-cache}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: autodeploy
spec:
  selector: {app: autodeploy}
  ports:
    - {name: http, port: 80, targetPort: http}
