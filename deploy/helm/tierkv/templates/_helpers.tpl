{{- define "tierkv.selector" -}}
app.kubernetes.io/name: tierkv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the context, a suffix for the name, and further labels. */}}
{{- define "tierkv.metadata" -}}
{{- $ := index . 0 -}}
name: {{ print $.Release.Name (index . 1) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- merge (include "tierkv.selector" $ | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{/* JSON's scalars and lists are TOML too. Helm's own toToml would write each whole number as a float. */}}
{{- define "tierkv.config" -}}
{{- $drives := required "Set `drives` to a list with a folder on each local drive." (.Values.drives | default nil) -}}
{{- $own := dict "path" $drives "disk" .Values.disk "host" (mulf .Values.hostGiB 1073741824 | int64) "bind" .Values.bind -}}
{{- $own = merge $own (dict "port" .Values.port "socket" (print .Values.socketDirectory "/tierkv.sock") "socket_mode" "660") -}}
{{- range $name, $value := .Values.settings }}
{{- $name = lower $name | replace "-" "_" }}
{{- if has $name (list "admin_key" "remote" "encryption_keys" "upstream_key") }}
{{- fail (printf "settings.%s would be in a ConfigMap. Give it through `secret` or `env`." $name) }}
{{- else if hasKey $own $name }}
{{- fail (printf "settings.%s is set by the chart. See values.yaml for the value that sets it." $name) }}
{{- else if hasPrefix "tls_" $name }}
{{- fail "The chart's probes and ServiceMonitor speak plain HTTP, so it takes no TLS settings." }}
{{- end }}
{{- $_ := set $own $name $value }}
{{- end }}
{{- range $name, $value := $own }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
