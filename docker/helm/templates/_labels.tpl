{{- define "adflow.labels" -}}
app.kubernetes.io/name: adflow
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
