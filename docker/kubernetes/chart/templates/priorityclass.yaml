{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "stacktap.priorityClass" . }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
value: {{ int .Values.priority }}
preemptionPolicy: Never
description: stacktap is scheduled before ordinary pods, and evicts none.
{{- end }}
