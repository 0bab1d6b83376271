apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "adflow.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.workers }}
  serviceName: {{ .Release.Name }}-workers
  # A worker of an earlier release exits for good once a later one has taken over, and must not hold up the rest.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "adflow.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "adflow.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "adflow.pod" . | nindent 6 }}
      containers:
        - name: worker
          command:
            - faust
            - -A
            - adflow
            - --datadir=/data/worker
            - worker
            - --web-bind=0.0.0.0
            - --web-port=6066
            - --web-host=$(POD_NAME).{{ .Release.Name }}-workers.{{ .Release.Namespace }}.svc
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            {{- include "adflow.env" . | nindent 12 }}
          ports:
            - { name: http, containerPort: 6066 }
          # A worker that waits for Kafka or restores its tables is healthy, but not ready.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "adflow.container" . | nindent 10 }}
      volumes:
        {{- include "adflow.volumes" . | nindent 8 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
