{{- if .Values.job }}
{{- if .Release.IsUpgrade }}
{{- fail "job is for helm template alone: as part of the release, it would run again at a rollback" }}
{{- end }}
# One command that needs stopped workers. Its pod lacks their labels, so no Service leads to it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-job
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      restartPolicy: Never
      {{- include "adflow.pod" . | nindent 6 }}
      containers:
        - name: command
          command:
            - adflow
            {{- range .Values.job }}
            - {{ toString . | replace "$" "$$" | quote }}
            {{- end }}
          env:
            {{- include "adflow.env" . | nindent 12 }}
          {{- include "adflow.container" . | nindent 10 }}
      volumes:
        - { name: data, emptyDir: {} }
        {{- include "adflow.volumes" . | nindent 8 }}
{{- end }}
