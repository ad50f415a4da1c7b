import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from findling.cluster.kubernetes import JobOptions, job_manifests, render, submit_job
from findling.cluster.kubernetes.options import default_job_name
from findling.storage_schemas.errors import FindlingError, UsageError
from support.control_plane import write_kubeconfig
from support.pods import expand, pod_specs
from support.processes import free_ports

IMAGE = "registry.example.com/findling:0.1.0"
SOURCE, STORE = "s3://photos/survey", "s3://results/survey.zarr"
EXAMPLE = Path(__file__).parents[2] / "deploy/kubernetes/examples/job.yaml"


def build(source=SOURCE, store=STORE, **options):
    return job_manifests(JobOptions(IMAGE, **options), store, ["discover", "--", source, store])


def containers(manifests):
    return {role: pod["containers"][0] for role, pod in pod_specs(manifests).items()}


def test_the_example_is_what_findling_renders():
    manifests = build(
        namespace="findling",
        workers=8,
        worker_cpus=4,
        service_account="findling",
        secret="findling-storage",
    )
    policy, secret, job = manifests
    text = render([policy, job]).replace(secret["metadata"]["name"], "job-key")
    assert re.sub(r"\A(#.*\n)+", "", EXAMPLE.read_text()) == text


def test_each_rendering_has_its_own_key_under_its_own_name(caplog):
    (_, first, job), (_, second, _) = build(), build()
    assert first["data"] != second["data"]
    assert first["metadata"]["name"] != second["metadata"]["name"]
    assert first["data"]["credentials.pem"] not in render([job])
    assert not caplog.text
    render([first])
    assert "private key" in caplog.text


def test_pods_are_unprivileged():
    for pod in pod_specs(build()).values():
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["automountServiceAccountToken"] is False
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


def test_the_scheduler_gets_neither_credentials_nor_data():
    for role, container in containers(build(secret="keys", volume_claim="photos")).items():
        mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert ("envFrom" in container) == ("/data" in mounts) == (role != "scheduler")


@pytest.mark.parametrize(
    ("cpus", "memory", "pod_bytes"),
    [(1, None, 2 * 2**30), (4, None, 8 * 2**30), (2, "3Gi", 3 * 2**30), (1, "1.7G", 1.7e9)],
)
def test_a_pod_holds_one_process_per_cpu_within_its_memory(cpus, memory, pod_bytes):
    worker = containers(build(worker_cpus=cpus, worker_memory=memory))["worker"]
    flags = dict(word.split("=") for word in worker["args"] if "=" in word)
    assert flags["--nworkers"] == worker["resources"]["limits"]["cpu"] == str(cpus)
    assert 1.5e9 * cpus <= int(flags["--memory-limit"]) * cpus < pod_bytes


def test_dask_understands_the_environment():
    import dask.config

    def settings(role):
        variables = {each["name"]: each["value"] for each in containers(build())[role]["env"]}
        return dask.config.collect_env(variables)["distributed"][role]

    assert settings("worker")["memory"] == {"target": False, "spill": False, "pause": False}
    assert settings("scheduler") == {"worker_ttl": "60s"}


@given(st.lists(st.text("$()A'\"\\ \n#:-é") | st.sampled_from(["$(A)", "$$(A)", "1e3", "y"])))
def test_arguments_reach_the_runner_as_typed(arguments):
    text = render(job_manifests(JobOptions(IMAGE), STORE, arguments))
    runner = containers(yaml.safe_load_all(text))["runner"]
    assert [expand(word, {"A": "secret"}) for word in runner["args"]] == arguments


@given(st.text())
def test_any_store_gives_a_valid_name(store):
    name = default_job_name(store)
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,51}[a-z0-9]", name)
    assert default_job_name(store + "/") == name


def test_names_are_readable_and_tell_stores_apart():
    names = {default_job_name(f"s3://{bucket}/My Survey.zarr") for bucket in "ab"}
    assert len(names) == 2
    assert all(name.startswith("findling-my-survey-") for name in names)
    assert len(default_job_name("s3://a/" + "long-" * 40)) <= 53


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("image", ""),
        ("image", "two words"),
        ("image", "https://registry.example.com/findling"),
        ("name", "x" * 54),
        ("name", "1st"),
        ("name", "Survey"),
        ("name", "survey\n"),
        ("namespace", "a.b"),
        ("secret", "KEY=value"),
        ("service_account", ""),
        ("image_pull_secret", "a/b"),
        ("volume_claim", "/data"),
        ("workers", 0),
        ("worker_cpus", 0.5),
        ("scheduler_cpus", -1),
        ("runner_cpus", True),
        ("restarts", -1),
        ("worker_memory", "1Gi"),
        ("worker_memory", "4GB"),
        ("scheduler_memory", "4096"),
        ("runner_memory", "512m"),
        ("runner_memory", "0Gi"),
    ],
)
def test_a_bad_option_is_refused_with_a_remedy(option, value):
    with pytest.raises(UsageError) as caught:
        JobOptions(**{"image": IMAGE, option: value})
    assert str(value).strip() in caught.value.cause
    assert caught.value.remedy


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/a",
        "s3://key:hunter2/with+slash@bucket/a",
        "https://example.com/list.txt?X-Amz-Signature=hunter2",
        "https://example.com/list.txt?sv=1&sig=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    for place in ("source", "store"):
        with pytest.raises(UsageError, match="Secret") as caught:
            build(**{place: url})
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "abfs://photos@account.example.com/a",
        "s3://photos/12:30/a@2x",
        "https://example.com:9000/a@2x/list.txt?page=2",
    ],
)
def test_other_urls_pass(url):
    assert url in containers(build(source=url))["runner"]["args"]


def test_rendering_imports_nothing_heavy():
    script = (
        "import sys; from findling.cluster.kubernetes import *;"
        "render(job_manifests(JobOptions('image'), 's3://a/b', [])); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "yaml" in loaded
    assert not {"dask", "distributed", "fsspec", "kubernetes", "numpy", "zarr"} & set(loaded)


class TestWithoutACluster:
    @pytest.fixture(autouse=True)
    def kubeconfig(self, tmp_path, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        return tmp_path / "kubeconfig"

    @pytest.mark.parametrize(
        "arguments",
        [
            {"store": "survey.zarr"},
            {"source": "file:///home/photos"},
            {"store": "/data/survey.zarr"},
            {"store": "/data/../tmp/survey.zarr", "volume_claim": "photos"},
        ],
    )
    def test_paths_that_pods_lack_are_refused(self, arguments):
        with pytest.raises(UsageError, match="cannot reach the local path"):
            submit_job(build(**arguments))

    def test_the_extra_is_named(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "kubernetes.client.api_client", None)
        with pytest.raises(UsageError, match=r"findling\[kubernetes\]"):
            submit_job(build("/data", "/data/survey.zarr", volume_claim="photos"))

    @pytest.mark.slow  # needs the `kubernetes` extra, like the other slow tests
    @pytest.mark.parametrize("text", [None, "", "[]", "token: hunter2: ["])
    def test_an_absent_or_broken_kubeconfig_is_named(self, kubeconfig, text):
        pytest.importorskip("kubernetes")
        if text is not None:
            kubeconfig.write_text(text)
        with pytest.raises(UsageError, match="no Kubernetes cluster") as caught:
            submit_job(build())
        assert "hunter2" not in str(caught.value)

    @pytest.mark.slow
    def test_a_cluster_that_is_down_is_named(self, kubeconfig):
        pytest.importorskip("kubernetes")
        server = f"https://127.0.0.1:{free_ports(1)[0]}"
        write_kubeconfig(kubeconfig, server, "token")
        with pytest.raises(FindlingError, match=f"no usable answer .* at {server}"):
            submit_job(build())
