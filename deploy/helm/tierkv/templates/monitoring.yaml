# Each node has a cache of its own, so this lists the pods and balances nothing.
apiVersion: v1
kind: Service
metadata: {{- include "tierkv.metadata" (list . "" dict) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "tierkv.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.port }}, targetPort: http}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "tierkv.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tierkv.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ quote .Values.secret.name }}, key: {{ quote .Values.secret.adminKey }}}
      # The alerts and the dashboard rely on these two labels.
      relabelings:
        - {action: replace, targetLabel: job, replacement: tierkv}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "tierkv.metadata" (list . "" .Values.alerts.labels) | nindent 2 }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tierkv.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  tierkv.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
