apiVersion: v1
kind: ConfigMap
metadata: {{- include "tierkv.metadata" (list . "" dict) | nindent 2 }}
data:
  tierkv.toml: | {{- include "tierkv.config" . | trim | nindent 4 }}
---
{{- $image := required "Set `image` to one that you have built from deploy/Dockerfile." .Values.image }}
{{- $memory := printf "%dMi" (mulf (addf .Values.hostGiB .Values.overheadGiB) 1024 | ceil | int64) }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "tierkv.metadata" (list . "" dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tierkv.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # One process owns a folder, so the old pod must end before the new one starts.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "tierkv.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "tierkv.config" . | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      {{- range $name := list "imagePullSecrets" "serviceAccountName" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with index $.Values $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Kubernetes does not apply fsGroup to a hostPath.
        - name: own-folders
          image: {{ quote $image }}
          command: {{ concat (list "chown" (printf "%d:%d" (int .Values.user) (int .Values.group)) .Values.socketDirectory) .Values.drives | toJson }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: {{ quote .Values.socketDirectory }}}
            {{- range $number, $folder := .Values.drives }}
            - {name: drive-{{ $number }}, mountPath: {{ quote $folder }}}
            {{- end }}
      containers:
        - name: tierkv
          image: {{ quote $image }}
          command: [tierkv, serve, --config, /etc/tierkv/tierkv.toml]
          env:
            {{- range $name, $key := dict "ADMIN_KEY" .Values.secret.adminKey "REMOTE" .Values.secret.remote "ENCRYPTION_KEYS" .Values.secret.encryptionKeys }}
            {{- if $key }}
            - name: TIERKV_{{ $name }}
              valueFrom:
                secretKeyRef: {name: {{ quote $.Values.secret.name }}, key: {{ quote $key }}}
            {{- end }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          # The port opens once the memory is resident and the drives have been read.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (int .Values.startupSeconds) 5 }}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # A restart loses the memory tier, so this one is slow to ask for it.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Engines go on hitting while the backlog is written, which leaves little for the flush after SIGTERM.
            preStop:
              exec:
                command: [tierkv, stats, {{ printf "unix://%s/tierkv.sock" .Values.socketDirectory | quote }}, --flush]
          resources:
            requests: {cpu: {{ quote .Values.cpu }}, memory: {{ $memory }}}
            limits: {memory: {{ $memory }}}
          securityContext:
            runAsNonRoot: true
            runAsUser: {{ int .Values.user }}
            runAsGroup: {{ int .Values.group }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tierkv, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: socket, mountPath: {{ quote .Values.socketDirectory }}}
            {{- range $number, $folder := .Values.drives }}
            - {name: drive-{{ $number }}, mountPath: {{ quote $folder }}}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ quote .Release.Name }}}
        - name: scratch
          emptyDir: {}
        - name: socket
          hostPath: {path: {{ quote .Values.socketDirectory }}, type: DirectoryOrCreate}
        {{- range $number, $folder := .Values.drives }}
        - name: drive-{{ $number }}
          hostPath: {path: {{ quote $folder }}, type: Directory}
        {{- end }}
