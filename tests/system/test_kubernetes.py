"""The manifests against a real API server and its controllers. There is no kubelet, so no pod runs."""

import contextlib
import json
import shutil

import pytest

from tests.support.waiting import wait_until
from tests.system.isolation import isolated
from tests.system.programs import ROOT, attempt, needs, run, running

pytestmark = needs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")

APPLY = ["kubectl", "apply", "--validate=strict", "--warnings-as-errors"]
# Each must be refused, or passing would prove nothing: (right, wrong, what the server says).
PLANTED_FAULTS = [
    ("readinessProbe:", "readynessProbe:", "unknown field"),
    ("containerPort: 7413", "containerPort: 74130", "between 1 and 65535"),
    ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", 'PodSecurity "restricted'),
]


@contextlib.contextmanager
def control_plane(folder):
    key, tokens, config = folder / "signing.key", folder / "tokens.csv", folder / "kubeconfig"
    run("openssl", "genrsa", "-out", key, "2048")
    tokens.write_text("secret,admin,admin,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{folder}/certs/apiserver.crt"}
    context = {"cluster": "test", "user": "admin", "namespace": "replaysvc"}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    api_server = [
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # it would refuse a loopback address
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--cert-dir={folder}/certs",
        f"--token-auth-file={tokens}",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    controllers = [
        "kube-controller-manager",
        f"--kubeconfig={config}",
        "--controllers=statefulset,serviceaccount,disruption",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        running("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", log=folder / "etcd.log"),
        running(*api_server, log=folder / "api.log"),
    ):
        patch.setenv("KUBECONFIG", str(config))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        wait_until(lambda: attempt("kubectl", "get", "--raw=/readyz").returncode == 0, timeout=180)
        with running(*controllers, log=folder / "controllers.log"):
            yield


def listed(kind, *flags):
    items = json.loads(run("kubectl", "get", kind, "--output=json", *flags))["items"]
    return {item["metadata"]["name"]: item for item in items}


@isolated
def test_a_real_control_plane_accepts_the_manifests_and_makes_a_pod_and_a_volume_for_each_shard(tmp_path):
    manifests = shutil.copytree(
        ROOT / "deploy/kubernetes", tmp_path / "manifests", ignore=shutil.ignore_patterns("token")
    )
    assert "token" in attempt("kubectl", "kustomize", manifests).stderr  # there is no default secret
    (manifests / "token").write_text("a-token-for-the-test\n")
    rendered = run("kubectl", "kustomize", manifests)

    with control_plane(tmp_path):
        run(*APPLY, "--kustomize", manifests)
        for right, wrong, complaint in PLANTED_FAULTS:
            faulty = rendered.replace(right, wrong)
            refused = attempt(*APPLY, "--dry-run=server", "--filename=-", input=faulty)
            assert refused.returncode != 0
            assert complaint in refused.stderr

        # The namespace enforces the restricted level on the pods that the controller makes.
        labels = listed("namespaces")["replaysvc"]["metadata"]["labels"]
        assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
        service = listed("services")["replaysvc"]["spec"]
        selector = "--selector=" + ",".join(f"{key}={value}" for key, value in service["selector"].items())
        wait_until(lambda: len(listed("pods", selector)) == 3, timeout=180)
        assert service["clusterIP"] == "None"
        for name, pod in listed("pods").items():
            volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (name, "replaysvc")
            assert volumes["data"]["persistentVolumeClaim"]["claimName"] == f"data-{name}"
        assert list(listed("secrets")[volumes["token"]["secret"]["secretName"]]["data"]) == ["token"]
        assert sorted(listed("persistentvolumeclaims")) == [f"data-replaysvc-{n}" for n in range(3)]

        run("kubectl", "scale", "statefulset/replaysvc", "--replicas=4")
        wait_until(lambda: "data-replaysvc-3" in listed("persistentvolumeclaims"))
