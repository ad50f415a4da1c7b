import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import findling
from findling.cluster.kubernetes.options import default_job_name
from findling.pipeline.operations.submit import _run_flags
from findling.pipeline.options import Flag, RunOptions
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io.locations import Location
from support.control_plane import write_kubeconfig
from support.pods import dry_run, expand, pod_specs
from support.processes import free_ports

EXAMPLES = Path(__file__).parents[2] / "deploy/kubernetes/examples"


def submit(source="s3://photos/survey", store="s3://results/survey.zarr", **options):
    return findling.submit(source, store, image="registry.example.com/findling:0.1.0", **options)


def containers(manifests):
    return {role: pod["containers"][0] for role, pod in pod_specs(manifests).items()}


def test_the_example_is_what_findling_renders():
    names = {"namespace": "findling", "service_account": "findling", "secret": "findling-storage"}
    text = submit(workers=8, worker_cpus=4, dry_run=True, **names)
    assert re.sub(r"\A(#.*\n)+", "", (EXAMPLES / "job.yaml").read_text()) == text


def test_a_dry_run_holds_no_key_and_is_always_the_same():
    manifests = dry_run()
    assert [each["kind"] for each in manifests] == ["NetworkPolicy", "DaskJob", "Job"]
    assert manifests == dry_run()


def test_pods_are_unprivileged():
    for pod in pod_specs(dry_run()).values():
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["automountServiceAccountToken"] is False
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


def test_the_scheduler_gets_neither_credentials_nor_data():
    for role, container in containers(dry_run(secret="keys", volume_claim="photos")).items():
        mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert ("envFrom" in container) == ("/data" in mounts) == (role != "scheduler")


@pytest.mark.parametrize(
    ("options", "cpus", "memory", "process_bytes"),
    [
        ({}, 1, "2Gi", 1.5e9),
        ({"worker_cpus": 4}, 4, "8Gi", 1.5e9),
        ({"worker_cpus": 2, "worker_memory": "3Gi"}, 2, "3Gi", 1.5e9),
        ({"worker_memory": "1.7G"}, 1, "1.7G", 1.5e9),
        ({"method": "context"}, 1, "3Gi", 2e9),
        ({"method": "lod-paper", "worker_cpus": 2}, 2, "8Gi", 3e9),
        ({"settings": {"features.backend": "torch"}}, 1, "4Gi", 3e9),
        ({"gpus": 2}, 2, "8Gi", 3e9),
    ],
)
def test_a_pod_holds_one_process_per_cpu_within_its_memory(options, cpus, memory, process_bytes):
    worker = containers(dry_run(**options))["worker"]
    flags = dict(word.split("=") for word in worker["args"] if "=" in word)
    assert flags["--nworkers"] == worker["resources"]["limits"]["cpu"] == str(cpus)
    assert worker["resources"]["limits"]["memory"] == memory
    pod_bytes = float(memory.strip("Gi")) * (2**30 if "i" in memory else 1e9)
    assert process_bytes * cpus <= int(flags["--memory-limit"]) * cpus < pod_bytes


def test_memory_that_suits_only_another_method_is_refused():
    with pytest.raises(UsageError, match="at least 3200M"):
        dry_run(method="lod-paper", worker_memory="2Gi")


def test_gpus_go_to_the_workers_and_choose_the_backend():
    found = containers(dry_run(gpus=2))
    gpus = {role: each["resources"]["limits"].get("nvidia.com/gpu") for role, each in found.items()}
    assert gpus == {"worker": "2", "scheduler": None, "runner": None}
    assert "--set=features.backend=torch" in found["runner"]["args"]
    assert not re.search("gpu|backend", str(dry_run()))
    with pytest.raises(UsageError, match="context cannot use a GPU"):
        dry_run(gpus=1, method="context")


def test_any_run_option_reaches_the_runner(monkeypatch):
    given = {"method": "lod", "seed": 0, "until": "features", "reset": True, "frozen": False}
    arguments = containers(dry_run(**given))["runner"]["args"]
    assert arguments[1:-3] == ["--method=lod", "--seed=0", "--reset", "--until=features"]
    added = {"other_store": Annotated[Location | None, Flag()]}
    monkeypatch.setattr(RunOptions, "__annotations__", added)
    assert _run_flags({"other_store": "s3://a/b/"}) == (["--other-store=s3://a/b"], ["s3://a/b"])


class TestPatches:
    @pytest.fixture
    def patched(self, tmp_path):
        def run(text, encoding="utf-8", **options):
            (tmp_path / "patch.yaml").write_text(text, encoding)
            return dry_run(patch=tmp_path / "patch.yaml", **options)

        return run

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    @pytest.mark.parametrize(
        "text",
        [
            "nodeSelector: {pool: é}\r\nenv: [{name: DAY, value: 2026-01-02}]",
            "spec: {nodeSelector: {pool: é}, containers: [env: [{name: DAY, value: 2026-01-02}]]}",
        ],
    )
    def test_fields_are_added_to_every_pod(self, patched, text, encoding):
        expected = pod_specs(dry_run())
        for pod in expected.values():
            pod["nodeSelector"] = {"pool": "é"}
            pod["containers"][0]["env"].append({"name": "DAY", "value": "2026-01-02"})
        manifests = patched(text, encoding)
        assert pod_specs(manifests) == expected
        assert manifests[2]["spec"]["template"]["spec"]["nodeSelector"] == {"pool": "é"}

    def test_a_role_or_a_container_can_be_named(self, patched):
        text = """
        tolerations: [{key: all}]
        serviceAccountName: theirs
        containers: [{name: runner, env: [{name: OMP_NUM_THREADS, value: "2"}]}]
        worker:
          tolerations: [{key: spot}]
          containers: [{resources: {limits: {cpu: null}}}]
        """
        manifests = patched(text, gpus=1)
        pods, found = pod_specs(manifests), containers(manifests)
        keys = {role: [each["key"] for each in pod["tolerations"]] for role, pod in pods.items()}
        assert keys["worker"] == ["nvidia.com/gpu", "all", "spot"]
        assert keys["runner"] == keys["scheduler"] == ["all"]
        assert found["worker"]["resources"]["limits"] == {"memory": "4Gi", "nvidia.com/gpu": "1"}
        for role, value in (("runner", "2"), ("worker", "1")):
            assert [v["value"] for v in found[role]["env"] if "OMP_" in v["name"]] == [value]
        assert manifests[2]["spec"]["template"]["spec"]["serviceAccountName"] == "findling-keeper"

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("", "no fields"),
            ("- a", "no fields"),
            ("a: [", "line 1"),
            ("worker: 3", "not a mapping"),
            ("env: {A: b}", "should be a list"),
            ("volumes: [data]", "should be a list of mappings"),
            ("containers: [{name: wroker}]", "not wroker"),
            ("a: &a [*a]", "Circular"),
            pytest.param("#" * 100_001, "100 kB", id="large"),
            pytest.param(
                "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9 if n else 0}]\n" for n in range(12)),
                "aliases",
                id="aliases",
            ),
        ],
    )
    def test_a_bad_file_is_named(self, patched, text, message):
        with pytest.raises(UsageError, match=f"patch.yaml is not a patch.*{message}"):
            patched(text)

    def test_an_absent_file_is_named(self, tmp_path):
        with pytest.raises(UsageError, match=r"Cannot read .*absent"):
            dry_run(patch=tmp_path / "absent")


def test_dask_understands_the_environment():
    import dask.config

    def settings(role):
        variables = {each["name"]: each["value"] for each in containers(dry_run())[role]["env"]}
        return dask.config.collect_env(variables)["distributed"][role]

    assert settings("worker")["memory"] == {"target": False, "spill": False, "pause": False}
    assert settings("scheduler") == {"worker_ttl": "60s"}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.text("$()A'\"\\ \n#:-é") | st.sampled_from(["$(A)", "$$(A)"]))
def test_arguments_reach_the_runner_as_typed(text):
    source = f"s3://photos/a{text}"
    assert expand(containers(dry_run(source))["runner"]["args"][-2], {"A": "secret"}) == source


@given(st.text())
def test_any_store_gives_a_valid_name(store):
    name = default_job_name(store)
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,51}[a-z0-9]", name)
    assert default_job_name(store + "a") != name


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
        ("gpus", -1),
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
        dry_run(**{option: value})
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
        with pytest.raises(UsageError, match="password or a signature") as caught:
            dry_run(**{place: url})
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
    assert url in containers(dry_run(source=url))["runner"]["args"]


def test_a_dry_run_needs_neither_dask_nor_the_extra():
    script = "import sys, findling; findling.submit('s3://a', 's3://b', image='i', dry_run=True)"
    loaded = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"])
    assert {b"yaml", b"distributed", b"kubernetes"} & set(loaded.split()) == {b"yaml"}


class TestWithoutACluster:
    @pytest.fixture(autouse=True)
    def kubeconfig(self, tmp_path, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        return tmp_path / "kubeconfig"

    @pytest.mark.slow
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
        pytest.importorskip("kubernetes")
        with pytest.raises(UsageError, match="cannot reach the local path"):
            submit(**arguments)

    def test_the_extra_is_named(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "kubernetes", None)
        with pytest.raises(UsageError, match=r"findling\[kubernetes\]"):
            submit("/data", "/data/survey.zarr", volume_claim="photos")

    @pytest.mark.slow  # needs the `kubernetes` extra, like the other slow tests
    @pytest.mark.parametrize("text", [None, "", "[]", "token: hunter2: ["])
    def test_an_absent_or_broken_kubeconfig_is_named(self, kubeconfig, text):
        pytest.importorskip("kubernetes")
        if text is not None:
            kubeconfig.write_text(text)
        with pytest.raises(UsageError, match="no Kubernetes cluster") as caught:
            submit()
        assert "hunter2" not in str(caught.value)

    @pytest.mark.slow
    def test_a_cluster_that_is_down_is_named(self, kubeconfig):
        pytest.importorskip("kubernetes")
        server = f"https://127.0.0.1:{free_ports(1)[0]}"
        write_kubeconfig(kubeconfig, server, "token")
        with pytest.raises(FindlingError, match=f"no usable answer .* at {server}"):
            submit()
