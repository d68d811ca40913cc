# `graphshard endpoint` on Kubernetes; see docs/kubernetes.md.
# Set the image and the volume claim, link `current` on that volume to a run, and make the Secret first:
#   kubectl create secret generic graphshard-endpoint --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: graphshard-endpoint
spec:
  selector:
    app.kubernetes.io/name: graphshard-endpoint
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphshard-endpoint
spec:
  replicas: 1  # rows that are sent to /rows stay in the one pod that got them
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: graphshard-endpoint
  template:
    metadata:
      labels:
        app.kubernetes.io/name: graphshard-endpoint
    spec:
      terminationGracePeriodSeconds: 45  # the pause below, then --timeout, then closing the model
      automountServiceAccountToken: false
      containers:
        - name: graphshard
          image: graphshard:latest
          workingDir: /data
          command: [graphshard]  # as process 1, so that `kill -HUP 1` reloads it
          args: [endpoint, current, --host=0.0.0.0, --port=8000, --timeout=30]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: GRAPHSHARD_TOKEN
              valueFrom:
                secretKeyRef: {name: graphshard-endpoint, key: token}
            - name: OMP_NUM_THREADS  # or torch would start a thread for each of the node's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 8
          lifecycle:
            preStop:  # the Service sends requests for a moment after the pod begins to end
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: graphshard}
        - name: scratch
          emptyDir: {}
