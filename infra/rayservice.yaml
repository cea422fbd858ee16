apiVersion: ray.io/v1
kind: RayService
metadata:
  name: chat
  labels:
    paceline-rayservice: chat
spec:
  upgradeStrategy:
    type: NewCluster
  rayClusterDeletionDelaySeconds: 300
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: chat
      import_path: serve.app:build
      runtime_env:
        env_vars:
          VLLM_ROCM_USE_AITER: '1'
      args:
        target:
          model: meta-llama/Llama-3.3-70B-Instruct
          accelerator: MI355X
          tensor_parallel_size: 2
          engine_args:
            max_num_seqs: 1024
            enable_auto_tool_choice: true
            tool_call_parser: llama3_json
        drafter:
          method: draft_model
          model: meta-llama/Llama-3.2-1B-Instruct
          num_speculative_tokens: 7
          placement: separate
          num_gpus: 0.5
      deployments:
      - name: Target
        num_replicas: 3
        user_config:
          autotune:
            enabled: true
        graceful_shutdown_timeout_s: 300
        max_surge_percent: 33
      - name: Drafter
        num_replicas: 2
        max_surge_percent: 50
    proxy_location: EveryNode
    controller_options:
      runtime_env:
        env_vars:
          PACELINE_AWAITED_WORKERS: '2'
          PACELINE_SPARE_PROXIES: inf
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: false
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
      labels:
        paceline-rayservice: chat
      template:
        metadata:
          labels:
            paceline-rayservice: chat
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        spec:
          terminationGracePeriodSeconds: 375
          containers:
          - name: ray-head
            image: paceline:rocm
            ports:
            - name: gcs-server
              containerPort: 6379
            - name: dashboard
              containerPort: 8265
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            env:
            - name: HF_HOME
              value: /models/huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/vllm
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY
              value: '1'
            - name: RAY_SERVE_NODE_COMPACTION_DELAY_S
              value: inf
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: cluster.ray_internals:watch_proxies
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD
              value: '0'
            - name: RAY_AUTH_SKIP_METRICS
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '330'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '345'
            - name: PACELINE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: PACELINE_API_KEY
                  optional: false
            - name: PACELINE_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: PACELINE_ADMIN_KEY
                  optional: true
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: HF_TOKEN
                  optional: true
            resources:
              requests:
                cpu: '2'
                memory: 8Gi
              limits:
                memory: 8Gi
            livenessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              initialDelaySeconds: 10
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 24
            readinessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              initialDelaySeconds: 10
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 4Gi
    workerGroupSpecs:
    - groupName: mi355x
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        num-gpus: '8'
        resources: '"{\"accelerator_type:AMD-Instinct-MI355X-OAM\": 1}"'
      labels:
        ray.io/accelerator-type: AMD-Instinct-MI355X-OAM
      template:
        metadata:
          labels:
            paceline-rayservice: chat
        spec:
          terminationGracePeriodSeconds: 375
          tolerations:
          - key: amd.com/gpu
            operator: Exists
            effect: NoSchedule
          topologySpreadConstraints:
          - maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
            labelSelector:
              matchLabels:
                paceline-rayservice: chat
                ray.io/group: mi355x
            matchLabelKeys:
            - ray.io/cluster
          containers:
          - name: ray-worker
            image: paceline:rocm
            ports:
            - name: serve
              containerPort: 8000
            - name: metrics
              containerPort: 8080
            env:
            - name: HF_HOME
              value: /models/huggingface
            - name: VLLM_CACHE_ROOT
              value: /models/vllm
            - name: RAY_USAGE_STATS_ENABLED
              value: '0'
            - name: RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY
              value: '1'
            - name: RAY_SERVE_NODE_COMPACTION_DELAY_S
              value: inf
            - name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH
              value: cluster.ray_internals:watch_proxies
            - name: RAY_SERVE_ENABLE_HA_PROXY
              value: '1'
            - name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD
              value: '0'
            - name: RAY_AUTH_SKIP_METRICS
              value: '1'
            - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S
              value: '330'
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: '345'
            - name: PACELINE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: PACELINE_API_KEY
                  optional: false
            - name: PACELINE_ADMIN_KEY
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: PACELINE_ADMIN_KEY
                  optional: true
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: chat
                  key: HF_TOKEN
                  optional: true
            resources:
              requests:
                cpu: '64'
                memory: 768Gi
                amd.com/gpu: '8'
              limits:
                memory: 768Gi
                amd.com/gpu: '8'
            livenessProbe:
              httpGet:
                path: /api/healthz
                port: 52365
              initialDelaySeconds: 10
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 24
            readinessProbe:
              httpGet:
                path: /-/healthz
                port: 8000
              initialDelaySeconds: 10
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 2
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: models
              mountPath: /models
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 384Gi
          - name: models
            hostPath:
              path: /var/cache/paceline
              type: DirectoryOrCreate
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chat
  labels:
    paceline-rayservice: chat
spec:
  podSelector:
    matchLabels:
      paceline-rayservice: chat
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          paceline-rayservice: chat
  - from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
    ports:
    - port: 8265
  - ports:
    - port: 8000
  - from:
    - namespaceSelector: {}
    ports:
    - port: 8080
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: chat-mi355x
  labels:
    paceline-rayservice: chat
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      paceline-rayservice: chat
      ray.io/group: mi355x
