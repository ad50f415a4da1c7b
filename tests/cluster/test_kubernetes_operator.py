"""Submitting to a real API server with the real Dask operator, as a user with only our Role."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from findling.cluster.kubernetes import JobOptions, job_manifests, render, submission, submit_job
from findling.storage_schemas.errors import FindlingError, UsageError
from support.control_plane import control_plane, missing_parts
from support.processes import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        bool(missing_parts()), reason=f"needs {missing_parts()}; see .ci/install-servers"
    ),
]

DEPLOY = Path(__file__).parents[2] / "deploy" / "kubernetes"


def manifests(name, extra=(), **options):
    store = f"s3://results/{name}.zarr"
    options = JobOptions("registry.example.com/findling:1", name=name, **options)
    return job_manifests(options, store, ["discover", *extra, "--", "s3://photos", store])


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        running.kubectl("apply", "-f", DEPLOY, "-f", DEPLOY / "examples" / "secret.yaml")
        yield running


def error_of(manifests):
    with pytest.raises(FindlingError) as caught:
        submit_job(manifests)
    return caught.value


@pytest.fixture(scope="module")
def on_the_way(plane):
    """What a submitter meets on a cluster that is only partly set up. Installs the CRDs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(plane.kubeconfig("submitter", "findling")))
        patch.setattr(submission, "PICKUP_SECONDS", 0)
        seen = {"no resource": error_of(manifests("early"))}
        plane.install_crds()
        seen["no operator"] = submit_job(manifests("early", workers=1))
        seen["no operator, again"] = error_of(manifests("early"))
    return seen


@pytest.fixture(scope="module")
def operated(plane, on_the_way):
    with plane.controllers():
        wait_for(
            lambda: find(plane, "pod", "early-runner"),
            "the operator",
            log=plane.folder / "operator.log",
        )
        yield plane


@pytest.fixture
def cluster(operated, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(operated.kubeconfig("submitter", "findling")))
    monkeypatch.setattr(submission, "PICKUP_SECONDS", 120)
    return operated


def find(cluster, kind, name):
    text = cluster.kubectl("get", "-n", "findling", kind, name, "--ignore-not-found", "-o=json")
    return json.loads(text) if text else None


def select(cluster, kinds, labels):
    selector = ",".join(f"{key}={value}" for key, value in labels.items())
    text = cluster.kubectl("get", "-n", "findling", kinds, "-l", selector, "-o=json")
    return json.loads(text)["items"]


def uids(objects):
    return {each["metadata"]["uid"] for each in objects}


def roles(pods):
    return sorted(pod["metadata"]["labels"]["dask.org/component"] for pod in pods)


def wait_for_pods(cluster, name, workers, other_than=frozenset()):
    def complete():
        pods = select(cluster, "pods", {"dask.org/cluster-name": name})
        expected = ["job-runner", "scheduler", *["worker"] * workers]
        return roles(pods) == expected and not uids(pods) & other_than and pods

    return wait_for(complete, f"the pods of {name}", log=cluster.folder / "operator.log")


def end_runner(cluster, name, phase):
    patch = json.dumps({"status": {"phase": phase}})
    words = ["-n", "findling", "pod", f"{name}-runner", "--subresource=status", "--type=merge"]
    cluster.kubectl("patch", *words, "-p", patch)


def test_a_cluster_without_the_resource_is_named(on_the_way):
    assert isinstance(on_the_way["no resource"], UsageError)
    assert "Install the Dask Kubernetes operator" in str(on_the_way["no resource"])


def test_a_job_that_no_operator_has_seen_is_live(on_the_way):
    assert not on_the_way["no operator"].picked_up
    assert "already running" in str(on_the_way["no operator, again"])


def test_the_namespace_refuses_pods_that_may_be_root(cluster):
    with pytest.raises(RuntimeError, match='violates PodSecurity "restricted'):
        cluster.kubectl("run", "-n", "findling", "root", "--image=x", "--dry-run=server")


def test_the_operator_makes_pods_that_only_each_other_can_reach(cluster):
    name = "j" * 53
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "photos", "namespace": "findling"},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    cluster.kubectl("apply", "-f-", stdin=json.dumps(claim))
    names = {"secret": "findling-storage", "image_pull_secret": "findling-storage"}
    names |= {"service_account": "findling", "volume_claim": "photos"}

    result = submit_job(manifests(name, workers=2, worker_cpus=3, **names))

    assert (result.name, result.namespace) == (name, "findling")
    assert (result.replaced, result.picked_up) == (False, True)
    pods = wait_for_pods(cluster, name, workers=2)
    deployments = select(cluster, "deployments", {"dask.org/cluster-name": name})
    assert roles(deployments) == ["scheduler", "worker", "worker"]
    assert {pod["status"]["qosClass"] for pod in pods} == {"Guaranteed"}

    # The server evaluates the selectors here, and another job's pods are in the namespace.
    wait_for_pods(cluster, "early", workers=1)
    policy = find(cluster, "networkpolicy", name)["spec"]
    ((peer,),) = (rule["from"] for rule in policy["ingress"])
    assert list(peer) == ["podSelector"]
    for selector in (policy["podSelector"], peer["podSelector"]):
        assert uids(select(cluster, "pods", selector["matchLabels"])) == uids(pods)

    service = find(cluster, "service", f"{name}-scheduler")["spec"]
    assert roles(select(cluster, "pods", service["selector"])) == ["scheduler"]
    address = f"tls://{name}-scheduler:{service['ports'][0]['port']}"
    for pod in pods:
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        assert set(volumes) <= {"tmp", "tls", "data"}  # no token
        assert find(cluster, "secret", volumes["tls"]["secret"]["secretName"])
        if roles([pod]) != ["scheduler"]:
            variables = pod["spec"]["containers"][0]["env"]
            given = [each["value"] for each in variables if each["name"].endswith("_ADDRESS")]
            assert given == [address]


def keys(cluster, name):
    return select(cluster, "secrets", {"dask.org/cluster-name": name})


def test_a_job_s_key_is_deleted_with_it(cluster):
    submit_job(manifests("keyed", workers=1))
    (key,) = keys(cluster, "keyed")
    (owner,) = key["metadata"]["ownerReferences"]
    assert owner["uid"] == find(cluster, "daskjob", "keyed")["metadata"]["uid"]
    cluster.kubectl("delete", "-n", "findling", "daskjob", "keyed")
    wait_for(lambda: not keys(cluster, "keyed"), "the Secret to go")


def test_a_job_whose_key_cannot_be_stored_is_taken_back(cluster):
    policy, secret, job = manifests("keyless", namespace="findling", workers=1)
    cluster.kubectl("create", "-f-", stdin=render([secret]))
    assert "already exists" in str(error_of([policy, secret, job]))
    wait_for(lambda: not find(cluster, "daskjob", "keyless"), "the job to go")


def test_applying_a_dry_run_again_leaves_a_live_job_its_key(cluster):
    first, second = (manifests("applied", namespace="findling", workers=1) for _ in range(2))
    cluster.kubectl("apply", "-f-", stdin=render(first))
    wait_for_pods(cluster, "applied", workers=1)
    cluster.kubectl("apply", "-f-", stdin=render(second))
    for pod in wait_for_pods(cluster, "applied", workers=1):
        (name,) = (v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v)
        assert find(cluster, "secret", name)["data"] == first[1]["data"]


def test_the_command_finds_its_job_again_by_the_store(cluster):
    command = [Path(sys.executable).with_name("findling"), "submit", "--image=findling"]
    first, second = (
        subprocess.run([*command, "s3://photos", store], capture_output=True, text=True)
        for store in ("s3://results/birds.zarr", "s3://results/birds.zarr/")
    )
    assert first.returncode == 0, first.stderr
    runner = first.stdout.split()[-1]  # of the command that follows the log
    wait_for(lambda: find(cluster, "pod", runner), "the runner's pod")
    assert second.returncode == 1
    assert "already running" in second.stderr


def test_a_live_job_is_left_alone(cluster):
    before = uids(wait_for_pods(cluster, "early", workers=1))
    (key,) = keys(cluster, "early")
    assert "already running" in str(error_of(manifests("early", workers=5)))
    assert keys(cluster, "early") == [key]
    assert uids(select(cluster, "pods", {"dask.org/cluster-name": "early"})) == before


@pytest.mark.parametrize("ending", ["failed", "succeeded", "vanished", "stopped"])
def test_submitting_again_replaces_an_ended_job(cluster, ending):
    submit_job(manifests(ending, workers=1))
    before = uids(wait_for_pods(cluster, ending, workers=1))
    if ending == "vanished":  # with its node; the operator leaves the cluster up
        cluster.kubectl("delete", "-n", "findling", "pod", f"{ending}-runner")
    elif ending == "stopped":
        cluster.kubectl("delete", "-n", "findling", "daskjob", ending)
    else:
        end_runner(cluster, ending, ending.title())
        wait_for(lambda: "endTime" in find(cluster, "daskjob", ending)["status"], "the job's end")

    result = submit_job(manifests(ending, ["--seed", "7"], workers=2))

    assert result.replaced == (ending != "stopped")
    wait_for_pods(cluster, ending, workers=2, other_than=before)
    assert "--seed" in find(cluster, "pod", f"{ending}-runner")["spec"]["containers"][0]["args"]
    assert find(cluster, "daskjob", ending)["status"]["jobStatus"] == "ClusterCreated"


@pytest.mark.parametrize("kind", ["NetworkPolicy", "DaskJob", "Service"])
def test_objects_of_others_are_never_touched(cluster, kind):
    name = f"their-{kind.lower()}"
    policy, _, job = manifests(name, namespace="findling", workers=1)
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": f"{name}-scheduler", "namespace": "findling"},
        "spec": {"ports": [{"port": 80}]},
    }
    theirs = {each["kind"]: each for each in (policy, job, service)}[kind]
    theirs["metadata"]["labels"] = {}
    cluster.kubectl("apply", "-f-", stdin=render([theirs]))
    if kind == "DaskJob":
        wait_for_pods(cluster, name, workers=1)
        end_runner(cluster, name, "Failed")
    before = find(cluster, kind, theirs["metadata"]["name"])

    assert "findling did not create it" in str(error_of(manifests(name)))

    after = find(cluster, kind, theirs["metadata"]["name"])
    assert (after["metadata"]["uid"], after["spec"]) == (before["metadata"]["uid"], before["spec"])
    assert "app.kubernetes.io/managed-by" not in after["metadata"].get("labels", {})


@pytest.mark.parametrize(
    ("user", "options", "message"),
    [
        ("submitter", {"secret": "typo"}, "no Secret typo"),
        ("submitter", {"image_pull_secret": "typo"}, "no Secret typo"),
        ("submitter", {"service_account": "typo"}, "no ServiceAccount typo"),
        ("submitter", {"volume_claim": "typo"}, "no PersistentVolumeClaim typo"),
        ("submitter", {"namespace": "typo"}, "forbidden.*typo.*Check the namespace"),
        ("admin", {"namespace": "typo"}, "no namespace typo"),
        ("stranger", {"secret": "findling-storage"}, "cannot get.*submitter.yaml"),
        ("unknown", {}, "does not accept your credentials"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_created(
    cluster, monkeypatch, user, options, message
):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig(user, "findling")))
    with pytest.raises(UsageError, match=message):
        submit_job(manifests("refused", **options))
    assert not find(cluster, "daskjob,networkpolicy", "refused")


def test_a_job_that_the_server_would_refuse_changes_nothing(cluster):
    policy, secret, job = manifests("invalid")
    job["spec"]["job"]["spec"]["unheardOf"] = True
    assert "unheardOf" in str(error_of([policy, secret, job]))
    assert not find(cluster, "daskjob,networkpolicy", "invalid")


def test_kubectl_reads_rendered_text_as_text(cluster):
    words = ["y", "N", "no", "1e3", "0o17", "0x1F", "1_000", "-.5", "~", "12:30", "a: b", "é\n#"]
    text = render(manifests("text", words, namespace="findling")[-1:])
    stored = json.loads(cluster.kubectl("create", "--dry-run=server", "-o=json", "-f-", stdin=text))
    assert stored["spec"]["job"]["spec"]["containers"][0]["args"][1:-3] == words


def test_the_server_accepts_the_example_job(cluster):
    output = cluster.kubectl("create", "--dry-run=server", "-f", DEPLOY / "examples" / "job.yaml")
    assert output.count("created") == 2
