"""Every environment variable that Paceline sets, and why."""

# Every command and engine

QUIET_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0"}

# A Ray of Paceline's own, on this machine

LOCAL_ENVIRONMENT = QUIET_RAY | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address becomes 127.0.0.1
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""Ray reads these as it is imported, so they must be set before."""

EQUAL_PRIORITY = {"RAY_worker_niceness": "0"}
"""At Ray's 15, a busy program leaves a worker 3% of a core, and a proxy cannot start in time."""

CHECKED = "PACELINE_CONFIG_CHECKED"
"""Set by `paceline run` for the Ray that it starts, which then need not check again."""

OWNER = "PACELINE_RAY_OWNER"
"""Marks the processes of one such Ray, so that none is left behind."""
KEEP_ENVIRONMENT = {"SPT_NOENV": "1"}
"""Or a process that sets its title overwrites its variables in /proc, and with them that mark."""

# Serve's controller and proxies

WATCH_PROXIES = {"RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "cluster.ray_internals:watch_proxies"}
"""Without it, a dead proxy is replaced only after three health checks, 10 s apart, and packing puts
a model's replicas on one node."""

PACKING = "RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY"
"""Without it, small replicas are spread and break up free nodes."""

COMPACTION_DELAY = "RAY_SERVE_NODE_COMPACTION_DELAY_S"
NO_COMPACTION = {COMPACTION_DELAY: "inf"}
"""Without it, packing moves running engines onto fewer nodes after five quiet minutes."""

SPARE_PROXIES = "PACELINE_SPARE_PROXIES"
"""How many nodes of each kind run a proxy though they have no replica. Ready pods need one."""
AWAITED_WORKERS = "PACELINE_AWAITED_WORKERS"
"""KubeRay deploys before its workers join, and the first to join would take every replica."""

HAPROXY = "RAY_SERVE_ENABLE_HA_PROXY"
HAPROXY_BINARY = "RAY_SERVE_HAPROXY_BINARY_PATH"
WITH_HAPROXY = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}

# Kubernetes

EVERY_POD = {
    **QUIET_RAY,
    PACKING: "1",
    **NO_COMPACTION,
    **WATCH_PROXIES,
    HAPROXY: "1",
    **WITH_HAPROXY,
    # Each cluster has a token of its own, which Prometheus cannot know. It guards all else.
    "RAY_AUTH_SKIP_METRICS": "1",
}


def pod_environment(models: str, drain_s: int, keys_file: str | None = None) -> dict[str, str]:
    """With downloads and compiled models under `models`."""
    return {
        "HF_HOME": f"{models}/huggingface",
        "VLLM_CACHE_ROOT": f"{models}/vllm",
        **EVERY_POD,
        # Each outlasts the one before: the replica, the proxy, the node, and the pod.
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(drain_s + 30),
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(drain_s + 45),
        **({"PACELINE_KEYS_FILE": keys_file} if keys_file else {}),
    }


def cpu_pod_environment(threads: int) -> dict[str, str]:
    """A pod may see all its host's cores, so engines in two pods would bind to the same ones."""
    return {BOUND_CORES: "nobind", AFFINITY: "none", **unbound_threads(threads)}


# Engines

PARSER_PLATFORM = {"VLLM_TARGET_DEVICE": "cpu"}
"""vLLM's parser needs some platform, and a head node with a ROCm build has no GPU to find."""

CACHED_FILES_ONLY = {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
"""For vLLM in a check. It downloads nothing, and waits for no hub."""

VLLM_CACHE = "VLLM_CACHE_ROOT"
"""A check has its own. What it learns there of a model's class for the CPU is not for engines."""

NO_WORKER_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

# Engines on a CPU

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # for the weights
NO_COMPILING = {"TORCH_COMPILE_DISABLE": "1"}  # vLLM's sampler compiles even in eager mode
PRELOAD = "LD_PRELOAD"  # for Intel's OpenMP

BOUND_CORES = "VLLM_CPU_OMP_THREADS_BIND"
"""Each worker's cores. Binding needs a worker process."""

AFFINITY = "KMP_AFFINITY"
"""Set to none. After a fork, Intel's OpenMP would bind every replica to the same first cores."""


def unbound_threads(count: int) -> dict[str, str]:
    """They soon stop spinning, since they share their cores with the scheduler."""
    return {"OMP_NUM_THREADS": str(count), "KMP_BLOCKTIME": "5", "KMP_TPAUSE": "0"}
