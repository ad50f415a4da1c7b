"""Submitting to a real API server with the real Dask operator, as a user with only our Role."""

import base64
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import findling
from findling.cluster.kubernetes.manifests import manifest, render
from findling.storage_schemas.errors import FindlingError, UsageError
from support.control_plane import control_plane, missing_parts
from support.pods import dry_run, process_of
from support.processes import background, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        bool(missing_parts()), reason=f"needs {missing_parts()}; see .ci/install-servers"
    ),
]

DEPLOY = Path(__file__).parents[2] / "deploy" / "kubernetes"


SUBMISSION = "findling.cluster.kubernetes.submission"


def submit(name, store=None, **options):
    store = store or f"s3://results/{name}.zarr"
    options = {"name": name, "image": "registry.example.com/findling:1"} | options
    return findling.submit("s3://photos", store, **options)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        running.kubectl("apply", "-f", DEPLOY, "-f", DEPLOY / "examples" / "secret.yaml")
        running.kubectl("create", "serviceaccount", "-n", "findling", "default")
        yield running


def error_of(name, **options):
    with pytest.raises(FindlingError) as caught:
        submit(name, **options)
    return caught.value


@pytest.fixture(scope="module")
def on_the_way(plane):
    """What a submitter meets on a cluster that is only partly set up. Installs the CRDs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(plane.kubeconfig("submitter", "findling")))
        patch.setattr(f"{SUBMISSION}.PICKUP_SECONDS", 0)
        seen = {"no resource": error_of("early")}
        plane.install_crds()
        submit("early", workers=1)
        seen["no operator, again"] = error_of("early")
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
    monkeypatch.setattr(f"{SUBMISSION}.PICKUP_SECONDS", 120)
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


def end_runner(cluster, name, phase, **status):
    patch = json.dumps({"status": {"phase": phase, **status}})
    words = ["-n", "findling", "pod", f"{name}-runner", "--subresource=status", "--type=merge"]
    cluster.kubectl("patch", *words, "-p", patch)


def test_a_cluster_without_the_resource_is_named(on_the_way):
    assert isinstance(on_the_way["no resource"], UsageError)
    assert "Install the Dask Kubernetes operator" in str(on_the_way["no resource"])


def test_a_job_that_no_operator_has_seen_is_live(on_the_way):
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

    result = submit(name, worker_cpus=3, **names)

    assert (result.name, result.namespace, result.action) == (name, "findling", "Submitted")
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


def job_status(cluster, name):
    return find(cluster, "daskjob", name)["status"]["jobStatus"]


def key_of(cluster, name):
    return find(cluster, "secret", f"{name}-tls")


def everything_of(cluster, name):
    kinds = "daskjobs,daskclusters,daskworkergroups,deployments,jobs,pods,services,secrets"
    names = cluster.kubectl("get", "-n", "findling", kinds, "-o=name").split()
    return [each for each in names if f"/{name}" in each]


@contextmanager
def keeper_of(cluster, name):
    """Run the keeper's pod as a process, with the rights of its service account."""
    (pod,) = wait_for(lambda: select(cluster, "pods", {"job-name": f"{name}-keeper"}), "its pod")
    (_, *arguments), _ = process_of(pod["spec"], {})
    kubeconfig = cluster.account_kubeconfig(pod["spec"]["serviceAccountName"], "findling")
    environment = os.environ | {"KUBECONFIG": str(kubeconfig)}
    with background([sys.executable, *arguments], cluster.folder / name, env=environment) as keeper:
        yield keeper
    assert "Error" not in (cluster.folder / name).read_text()


def test_gpus_and_patches_reach_the_pods(cluster):
    submit("patched", workers=1, gpus=2, patch=DEPLOY / "examples" / "patch.yaml")
    pods = wait_for_pods(cluster, "patched", workers=1)
    keepers = wait_for(lambda: select(cluster, "pods", {"job-name": "patched-keeper"}), "a keeper")
    for pod in pods + keepers:
        (container,) = pod["spec"]["containers"]
        is_worker = container["name"] == "worker"
        tolerated = {each["key"] for each in pod["spec"]["tolerations"]}
        gpus = container["resources"]["limits"].get("nvidia.com/gpu")
        assert gpus == ("2" if is_worker else None)
        assert ({"nvidia.com/gpu", "spot"} <= tolerated) == is_worker
        assert pod["spec"]["nodeSelector"] == {"pool": "spot" if is_worker else "batch"}
        assert {"name": "TZ", "value": "Europe/Berlin"} in container["env"]
        assert pod["metadata"]["labels"]["team"] == "vision"


def test_submitting_a_live_job_again_resizes_it(cluster):
    submit("resized", workers=1)
    first = uids(wait_for_pods(cluster, "resized", workers=1))
    assert submit("resized", workers=3).action == "Resized"
    grown = uids(wait_for_pods(cluster, "resized", workers=3))
    submit("resized", workers=2)
    shrunk = uids(wait_for_pods(cluster, "resized", workers=2))
    assert first < grown > shrunk
    group = ("daskworkergroup", "resized-default")
    wait_for(lambda: find(cluster, *group)["spec"]["worker"]["replicas"] == 2, "the operator")
    job = find(cluster, "daskjob", "resized")
    assert job["spec"]["cluster"]["spec"]["worker"]["replicas"] == 2


def test_a_lost_runner_is_replaced_until_one_ends_by_itself(cluster):
    name, runner = "kept", ("-n", "findling", "pod", "kept-runner")
    disrupted = [{"type": "DisruptionTarget", "status": "True"}]
    submit(name, workers=1)
    key, pods = key_of(cluster, name), wait_for_pods(cluster, name, workers=1)
    with keeper_of(cluster, name) as keeper:
        for lose_runner in (
            lambda: cluster.kubectl("delete", *runner),
            lambda: end_runner(cluster, name, "Failed", reason="Evicted"),
            lambda: end_runner(cluster, name, "Failed", conditions=disrupted),
        ):
            end_runner(cluster, name, "Running")
            wait_for(lambda: job_status(cluster, name) == "Running", "the operator")
            lose_runner()
            pods = wait_for_pods(cluster, name, workers=1, other_than=uids(pods))
            wait_for(lambda: job_status(cluster, name) == "ClusterCreated", "the operator")
        assert key_of(cluster, name) == key
        end_runner(cluster, name, "Failed")
        assert keeper.wait(60) == 0
    labels = {"dask.org/cluster-name": name}
    wait_for(lambda: roles(select(cluster, "pods", labels)) == ["job-runner"], "the workers to go")
    assert job_status(cluster, name) == "Failed"


def test_deleting_a_job_deletes_its_workers_key_and_keeper(cluster):
    submit("deleted", workers=1)
    wait_for_pods(cluster, "deleted", workers=1)
    made = set(everything_of(cluster, "deleted"))
    assert {"secret/deleted-tls", "job.batch/deleted-keeper"} < made
    cluster.kubectl("delete", "-n", "findling", "daskjob", "deleted")
    wait_for(lambda: not everything_of(cluster, "deleted"), "everything to go")


def test_a_namespace_without_the_keeper_s_account_is_warned_of(cluster, monkeypatch, caplog):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig("admin", "default")))
    assert submit("unkept", workers=1).namespace == "default"
    assert "apply deploy/kubernetes/namespace.yaml" in caplog.text


def test_a_job_whose_key_cannot_be_stored_is_taken_back(cluster, monkeypatch):
    def refuse(*_):
        raise FindlingError("No room for a Secret.")

    monkeypatch.setattr(f"{SUBMISSION}.keeper.create_key", refuse)
    assert "No room" in str(error_of("keyless"))
    wait_for(lambda: not find(cluster, "daskjob", "keyless"), "the job to go")


def test_an_applied_dry_run_gets_a_key_from_its_keeper_and_keeps_it(cluster):
    text = submit("applied", namespace="findling", workers=1, dry_run=True)
    cluster.kubectl("apply", "-f-", stdin=text)
    before = uids(wait_for_pods(cluster, "applied", workers=1))
    with keeper_of(cluster, "applied") as keeper:
        key = wait_for(lambda: key_of(cluster, "applied"), "the key", process=keeper)
        assert b"PRIVATE KEY" in base64.b64decode(key["data"]["credentials.pem"])
        cluster.kubectl("apply", "-f-", stdin=text)
        assert uids(wait_for_pods(cluster, "applied", workers=1)) == before
        assert key_of(cluster, "applied") == key
        cluster.kubectl("delete", "-n", "findling", "daskjob", "applied")
        assert keeper.wait(60) == 0
    wait_for(lambda: not key_of(cluster, "applied"), "the key to go")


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


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"workers": 5, "store": "s3://a/other"}])
def test_a_live_job_is_otherwise_left_alone(cluster, options):
    before, key = uids(wait_for_pods(cluster, "early", workers=1)), key_of(cluster, "early")
    error = error_of("early", **options)
    assert (error.exit_status, "already running" in str(error)) == (1, True)
    assert key_of(cluster, "early") == key
    assert uids(select(cluster, "pods", {"dask.org/cluster-name": "early"})) == before


@pytest.mark.parametrize("ending", ["failed", "succeeded", "vanished", "stopped"])
def test_submitting_again_replaces_an_ended_job(cluster, ending):
    submit(ending, workers=1)
    before = uids(wait_for_pods(cluster, ending, workers=1))
    if ending == "vanished":  # with its node; the operator leaves the cluster up
        cluster.kubectl("delete", "-n", "findling", "pod", f"{ending}-runner")
    elif ending == "stopped":
        cluster.kubectl("delete", "-n", "findling", "daskjob", ending)
    else:
        end_runner(cluster, ending, ending.title())
        wait_for(lambda: "endTime" in find(cluster, "daskjob", ending)["status"], "the job's end")

    result = submit(ending, seed=7, workers=2)

    assert result.action == ("Submitted" if ending == "stopped" else "Resubmitted")
    wait_for_pods(cluster, ending, workers=2, other_than=before)
    assert "--seed=7" in find(cluster, "pod", f"{ending}-runner")["spec"]["containers"][0]["args"]
    wait_for(lambda: job_status(cluster, ending) == "ClusterCreated", "the job's status")


@pytest.mark.parametrize("kind", ["NetworkPolicy", "DaskJob", "Service", "Secret"])
def test_objects_of_others_are_never_touched(cluster, kind):
    name = f"their-{kind.lower()}"
    policy, job, _ = dry_run(name=name, namespace="findling", workers=1)
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": f"{name}-scheduler", "namespace": "findling"},
        "spec": {"ports": [{"port": 80}]},
    }
    secret = manifest("Secret", {"name": f"{name}-tls", "namespace": "findling"})
    theirs = {each["kind"]: each for each in (policy, job, service, secret)}[kind]
    theirs["metadata"]["labels"] = {}
    cluster.kubectl("apply", "-f-", stdin=render([theirs]))
    if kind == "DaskJob":
        wait_for_pods(cluster, name, workers=1)
        end_runner(cluster, name, "Failed")
    before = find(cluster, kind, theirs["metadata"]["name"])

    assert re.match(f"{kind} {name}.*findling did not create it", str(error_of(name)))

    after = find(cluster, kind, theirs["metadata"]["name"])
    assert (uids([after]), after.get("spec")) == (uids([before]), before.get("spec"))
    assert "app.kubernetes.io/managed-by" not in after["metadata"].get("labels", {})


@pytest.mark.parametrize(
    ("user", "options", "message"),
    [
        ("submitter", {"secret": "typo"}, "no Secret typo"),
        ("submitter", {"image_pull_secret": "typo"}, "no Secret typo"),
        ("submitter", {"service_account": "typo"}, 'serviceaccount "typo" not found'),
        ("submitter", {"volume_claim": "typo"}, "no PersistentVolumeClaim typo"),
        ("submitter", {"namespace": "typo"}, "forbidden.*typo.*Check the namespace"),
        ("admin", {"namespace": "typo"}, '"typo" not found'),
        ("stranger", {"secret": "findling-storage"}, "cannot get.*submitter.yaml"),
        ("unknown", {}, "does not accept your credentials"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_created(
    cluster, monkeypatch, user, options, message
):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig(user, "findling")))
    with pytest.raises(UsageError, match=message):
        submit("refused", **options)
    assert not find(cluster, "daskjob,networkpolicy", "refused")


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("worker: {unheardOf: true}", "unheardOf"),
        ("scheduler: {tolerations: [{operator: Maybe}]}", "Maybe"),
        ("keeper: {nodeSelector: {pool: a b}}", "a b"),
        ("hostNetwork: true", "violates PodSecurity"),
    ],
)
def test_a_job_that_the_server_would_refuse_changes_nothing(cluster, tmp_path, patch, message):
    (tmp_path / "patch.yaml").write_text(patch)
    with pytest.raises(UsageError, match=message):
        submit("invalid", patch=tmp_path / "patch.yaml")
    assert not find(cluster, "daskjob,networkpolicy", "invalid")


def test_kubectl_reads_rendered_text_as_text(cluster):
    words = ["y", "N", "no", "1e3", "0o17", "0x1F", "1_000", "-.5", "~", "12:30", "a: b", "é\n#"]
    _, job, _ = dry_run(namespace="findling")
    job["spec"]["job"]["spec"]["containers"][0]["args"] = words
    stored = cluster.kubectl("create", "--dry-run=server", "-o=json", "-f-", stdin=render([job]))
    assert json.loads(stored)["spec"]["job"]["spec"]["containers"][0]["args"] == words


def test_the_server_accepts_the_example_job(cluster):
    output = cluster.kubectl("create", "--dry-run=server", "-f", DEPLOY / "examples" / "job.yaml")
    assert output.count("created") == 3
