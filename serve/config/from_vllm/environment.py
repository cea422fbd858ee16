"""Which of a server's variables belong in a config."""

from serve.config.from_vllm.secrets import is_secret_variable
from serve.config.from_vllm.shell_words import require_known, why_unknown


def kept_variables(env: dict[str, str], notes: list[str]) -> dict[str, str]:
    kept = {}
    for name, value in env.items():
        if is_secret_variable(name, value):
            notes.append(f"{name} is left out, since Ray logs configs; set it in the environment")
        elif name.endswith(("_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")):
            notes.append(f"{name} is left out, since Ray gives each replica its GPUs")
        elif name == "VLLM_HOST_IP":
            notes.append(f"{name} is left out, since each node has its own; set it there")
        elif f"${name} is a shell variable with no value" in (why_unknown(value) or ""):
            notes.append(f"{name} is left out, since it takes the shell's own value; set it there")
        else:
            kept[name] = value
    require_known(*kept.values())
    return kept
