{{- define "stacktap.name" -}}
{{ ternary .Release.Name (print .Release.Name "-stacktap") (contains "stacktap" .Release.Name) }}
{{- end }}

{{/* For what is in no namespace, and so must differ between releases of one name. */}}
{{- define "stacktap.clusterName" -}}
{{ include "stacktap.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* A class cannot change its value, so the value is in its name. */}}
{{- define "stacktap.priorityClass" -}}
{{ .Values.priorityClassName | default (printf "%s.%d" (include "stacktap.clusterName" .) (int .Values.priority)) }}
{{- end }}

{{- define "stacktap.selector" -}}
app.kubernetes.io/name: stacktap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stacktap.labels" -}}
{{ include "stacktap.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "stacktap.configuration" -}}
{{- $exporters := deepCopy .Values.exporters }}
{{- if .Values.endpoint }}
{{- $_ := set $exporters "otlp_grpc" (set (get $exporters "otlp_grpc" | default dict) "endpoint" .Values.endpoint) }}
{{- end }}
{{- if not $exporters }}
{{- fail "stacktap needs a destination: set `endpoint` to an OTLP/gRPC URL, or define `exporters`" }}
{{- end -}}
receivers:
  stacktap: {{- toYaml .Values.receiver | nindent 4 }}
processors: {{- toYaml .Values.processors | nindent 2 }}
exporters: {{- toYaml $exporters | nindent 2 }}
service:
  pipelines:
    profiles:
      receivers: [stacktap]
      processors: {{ keys .Values.processors | sortAlpha | toJson }}
      exporters: {{ keys $exporters | sortAlpha | toJson }}
  telemetry:
    endpoint: {{ printf "%s:%d" .Values.health.address (int .Values.health.port) | quote }}
    logs: { level: {{ .Values.logLevel }}, encoding: json }
{{- end }}
