"""Reads a DaskJob's containers as a kubelet would."""

import re

import yaml

import findling


def dry_run(source="s3://photos/survey", store="s3://results/survey.zarr", **options):
    """Return the objects that `findling submit --dry-run` prints."""
    options = {"image": "registry.example.com/findling:0.1.0", "dry_run": True} | options
    return list(yaml.safe_load_all(findling.submit(source, store, **options)))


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


def process_of(pod, secrets):
    """Return the command line and the variables of a pod's one container."""
    (container,) = pod["containers"]
    variables = {}
    for source in container.get("envFrom", []):
        variables |= secrets[source["secretRef"]["name"]]
    variables |= {each["name"]: each["value"] for each in container.get("env", [])}
    words = container["command"] + container.get("args", [])
    return [expand(word, variables) for word in words], variables
