apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "stacktap.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stacktap.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "stacktap.selector" . | nindent 6 }}
  # No surge: two agents on one node would count its time twice.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: {{ toJson .Values.maxUnavailable }}, maxSurge: 0 }
  minReadySeconds: 10
  template:
    metadata:
      labels: {{- merge (include "stacktap.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "stacktap.configuration" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "stacktap.name" . }}
      priorityClassName: {{ include "stacktap.priorityClass" . }}
      hostPID: true
      enableServiceLinks: false
      # The last flush may take 20 s.
      terminationGracePeriodSeconds: 30
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: stacktap
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --config=/etc/stacktap/stacktap.yaml]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: NODE_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - { name: health, containerPort: {{ int .Values.health.port }} }
          startupProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            # A container's capabilities take effect only for root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- $capabilities := concat .Values.capabilities .Values.extraCapabilities | uniq }}
            # Kubernetes does not let this be false beside SYS_ADMIN.
            allowPrivilegeEscalation: {{ has "SYS_ADMIN" $capabilities }}
            capabilities: { drop: [ALL], add: {{ toJson $capabilities }} }
            seccompProfile: {{ toJson .Values.seccompProfile }}
            appArmorProfile: {{ toJson .Values.appArmorProfile }}
            seLinuxOptions: {{ toJson .Values.seLinuxOptions }}
          volumeMounts:
            - { name: config, mountPath: /etc/stacktap, readOnly: true }
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: { name: {{ include "stacktap.name" . }} }
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
