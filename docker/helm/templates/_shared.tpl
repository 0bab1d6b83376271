{{- define "adflow.labels" -}}
app.kubernetes.io/name: adflow
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* What the workers and the Job have in common. */}}

{{- define "adflow.pod" -}}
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
{{- end }}

{{- define "adflow.env" -}}
{{- range prepend .Values.secret.settings "ADFLOW_API_TOKEN" | uniq }}
- { name: {{ . }}_FILE, value: /secrets/{{ . }} }
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- /* As JSON, a million is written 1000000 and not 1e+06. Kubernetes reads $$ as $. */}}
- name: {{ $name | quote }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{- define "adflow.container" -}}
image: {{ .Values.image | quote }}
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
{{- end }}

{{- define "adflow.volumes" -}}
- { name: tmp, emptyDir: {} }
- name: secrets
  secret:
    secretName: {{ .Values.secret.name | quote }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
