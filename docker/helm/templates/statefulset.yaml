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
      # A Service whose name starts with adflow would otherwise set ADFLOW_ variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: worker
          image: {{ .Values.image | quote }}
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
            {{- range prepend .Values.secret.settings "ADFLOW_API_TOKEN" | uniq }}
            - { name: {{ . }}_FILE, value: /secrets/{{ . }} }
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            {{- /* As JSON, a million is written 1000000 and not 1e+06. Kubernetes reads $$ as $. */}}
            - name: {{ $name | quote }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
            {{- end }}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        - name: secrets
          secret:
            secretName: {{ .Values.secret.name | quote }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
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
