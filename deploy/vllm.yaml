# vLLM on the cache of whichever node it lands on. Install the chart first, and name your own image.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      # A Service named vllm would set VLLM_PORT, which vLLM reads as one of its own settings.
      enableServiceLinks: false
      securityContext:
        supplementalGroups: [10001]  # The chart's `group`, which may open the socket.
      containers:
        - name: vllm
          image: tierkv-vllm  # The target `vllm` of deploy/Dockerfile.
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --enable-prompt-tokens-details
            - --kv-transfer-config
            - >-
              {"kv_connector": "TierKVConnector", "kv_connector_module_path": "tierkv.connector.vllm",
              "kv_role": "kv_both", "kv_connector_extra_config": {"path": "unix:///run/tierkv/tierkv.sock"}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            # The directory, since a daemon that restarts replaces the socket.
            - {name: tierkv, mountPath: /run/tierkv, readOnly: true}
            - {name: shm, mountPath: /dev/shm}  # For vLLM itself.
      volumes:
        - name: tierkv
          hostPath: {path: /run/tierkv, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
