apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replaysvc
spec:
  serviceName: replaysvc
  podManagementPolicy: Parallel  # shards are independent
  selector:
    matchLabels:
      app.kubernetes.io/name: replaysvc
  template:
    metadata:
      labels:
        app.kubernetes.io/name: replaysvc
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could start with REPLAYSVC_ too
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or every start would visit every file
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: replaysvc
      containers:
        - name: server
          image: replaysvc
          args: [serve]
          env:
            - {name: REPLAYSVC_TOKEN_FILE, value: /etc/replaysvc/token}
            - {name: REPLAYSVC_HEALTH, value: "0.0.0.0:7413"}
            - {name: REPLAYSVC_HTTP, value: "0.0.0.0:7412"}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: health, containerPort: 7413}  # probes send no token and no TLS
            - {name: http, containerPort: 7412}
          # Live from the start, so that a long recovery is never cut short; ready only after it.
          livenessProbe:
            grpc: {port: 7413, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 7413}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: token, mountPath: /etc/replaysvc, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: replaysvc-token, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
