# For the dashboard, the API and the commands. Any ready worker gives the whole answer.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "adflow.labels" . | nindent 4 }}
spec:
  selector: {{- include "adflow.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 6066, targetPort: http }
---
# Gives each worker a name. The others, and Prometheus, must find it while it is not ready too.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{- include "adflow.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "adflow.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 6066, targetPort: http }
