apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stacktap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
{{- if ne (toString (dig "kubernetes" "enabled" true .Values.receiver)) "false" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stacktap.clusterName" . }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "stacktap.clusterName" . }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "stacktap.clusterName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "stacktap.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
