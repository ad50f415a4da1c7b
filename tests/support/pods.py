"""Reads a DaskJob's containers as a kubelet would."""

import base64
import re


def pod_specs(manifests):
    (spec,) = (each["spec"] for each in manifests if each["kind"] == "DaskJob")
    cluster = spec["cluster"]["spec"]
    return {
        "scheduler": cluster["scheduler"]["spec"],
        "worker": cluster["worker"]["spec"],
        "runner": spec["job"]["spec"],
    }


def expand(word, variables):
    """Apply Kubernetes' rules: $$ is $, and $(NAME) is the variable if there is one."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]),
        word,
    )


def mount_secrets(pod, manifests, root):
    """Write a pod's Secret volumes under `root`, and return where each mount point went."""
    data = {each["metadata"]["name"]: each["data"] for each in manifests if "data" in each}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    moved = {}
    for mount in pod["containers"][0]["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            folder = root / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            for name, value in data[secret["secretName"]].items():
                (folder / name).write_bytes(base64.b64decode(value))
            moved[mount["mountPath"]] = str(folder)
    return moved


def process_of(pod, secrets):
    """Return the command line and the variables of a pod's one container."""
    (container,) = pod["containers"]
    variables = {}
    for source in container.get("envFrom", []):
        variables |= secrets[source["secretRef"]["name"]]
    variables |= {each["name"]: each["value"] for each in container["env"]}
    words = container["command"] + container.get("args", [])
    return [expand(word, variables) for word in words], variables
