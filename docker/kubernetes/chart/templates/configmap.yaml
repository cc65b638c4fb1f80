apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stacktap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
data:
  stacktap.yaml: | {{- include "stacktap.configuration" . | nindent 4 }}
