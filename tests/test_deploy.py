"""The Kubernetes manifests, with local processes in place of pods."""

import re
import subprocess
import time
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml
from conftest import BINARY, ROOT
from helpers import chat, get, respond, until

MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text()))
DAILY_LIMIT = 7


def manifest(kind, name="tidegate"):
    [found] = [each for each in MANIFESTS if (each["kind"], each["metadata"]["name"]) == (kind, name)]
    return found


DEPLOYMENT = manifest("Deployment")["spec"]
POD = DEPLOYMENT["template"]["spec"]
[GATEWAY] = POD["containers"]
[REDIS] = manifest("StatefulSet", "tidegate-redis")["spec"]["template"]["spec"]["containers"]


@pytest.mark.parametrize("each", MANIFESTS, ids=lambda each: f"{each['kind']}/{each['metadata']['name']}")
def test_each_manifest_passes_strict_schema_validation(each):
    kubernetes_validate.validate(each, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(each | {"stray": 1}, "1.34", strict=True)


def test_services_select_their_pods_and_the_manifests_match_the_image():
    for kind, name in (("Deployment", "tidegate"), ("StatefulSet", "tidegate-redis")):
        service, pod = manifest("Service", name)["spec"], manifest(kind, name)["spec"]["template"]
        [port], [exposed] = service["ports"], pod["spec"]["containers"][0]["ports"]
        assert service["selector"] == pod["metadata"]["labels"] and port["targetPort"] == exposed["name"]
    assert manifest("PodDisruptionBudget")["spec"]["selector"] == DEPLOYMENT["selector"]
    port = GATEWAY["ports"][0]["containerPort"]
    assert f'listen = "0.0.0.0:{port}"' in manifest("ConfigMap")["data"]["tidegate.toml"]
    assert f"USER {POD['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    assert not [mount for mount in GATEWAY["volumeMounts"] if "subPath" in mount]


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)


def environment(container, secrets):
    variables = {}
    for each in container["env"]:
        source = each.get("valueFrom", {}).get("secretKeyRef")
        variables[each["name"]] = secrets[source["name"]][source["key"]] if source else expand(each["value"], variables)
    return variables


def mount(folder, files):
    """Writes or updates a volume as the kubelet does, by switching one symlink to a new folder."""
    version = folder / f"..{time.monotonic_ns()}"
    version.mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").rename(folder / "..data")


def keys(file, *words):
    return subprocess.check_output([BINARY, "keys", *words, "--keys", file], text=True, timeout=30).strip()


def bearer(key):
    return {"authorization": f"Bearer {key}", "host": "tidegate:8787"}


@pytest.fixture
def cluster(start, redis, serve_http, tmp_path):
    heard = []

    def answer(request):
        heard.append(request.headers["authorization"])
        respond(request, {"choices": [{"message": {"role": "assistant", "content": "Noon."}, "finish_reason": "stop"}]})

    key = keys(tmp_path / "keys.toml", "create", "research")
    secrets = {
        "tidegate-keys": {"keys.toml": (tmp_path / "keys.toml").read_text()},
        "tidegate-providers": {"openai": "sk-first"},
        "tidegate-redis": {"password": "0123abcd"},
    }
    words = [expand(word, environment(REDIS, secrets)).replace("/data", str(tmp_path)) for word in REDIS["args"]]
    store = redis(*(f"{flag.removeprefix('--')} {value}" for flag, value in zip(words[::2], words[1::2], strict=True)))

    def local(text):
        text = text.replace("/etc/tidegate", f"{tmp_path}/etc/tidegate")
        return text.replace("tidegate-redis:6379", f"127.0.0.1:{store.port}")

    config = local(manifest("ConfigMap")["data"]["tidegate.toml"])
    config, addresses = re.subn(r'https://[^/"]+', f"http://127.0.0.1:{serve_http(answer)}", config)
    assert addresses == config.count("kind =")
    config = re.sub(r"rpd = \S+", f"rpd = {DAILY_LIMIT}", config)
    paths = {each["name"]: tmp_path / each["mountPath"].lstrip("/") for each in GATEWAY["volumeMounts"]}
    for volume in POD["volumes"]:
        if "secret" in volume:
            mount(paths[volume["name"]], secrets[volume["secret"]["secretName"]])
        elif "configMap" in volume:
            mount(paths[volume["name"]], {"tidegate.toml": config})

    def pods():
        variables = {name: local(value) for name, value in environment(GATEWAY, secrets).items()}
        # Each pod has its own data directory, so pods share state only through Redis.
        started = [
            start(*map(local, GATEWAY["args"]), env=variables | {"XDG_DATA_HOME": f"{tmp_path}/{time.monotonic_ns()}"})
            for _ in range(DEPLOYMENT["replicas"])
        ]
        for pod in started:
            pod.url = pod.wait_for(r"listening on (http://[\d.:]+)")[1]
        until(lambda: all(get(pod, "/readyz")["replicas"] >= 3 for pod in started))
        return started

    return SimpleNamespace(pods=pods, key=key, heard=heard, store=store, paths=paths)


def test_three_replicas_require_a_key_and_share_a_limit_that_survives_restarts(cluster):
    pods = cluster.pods()
    assert len(pods) == 3 and "NOAUTH" in cluster.store.ask("ping")
    for pod in pods:
        assert chat(pod)[0] == chat(pod, bearer("sk-first"))[0] == 401
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert get(pod, GATEWAY[probe]["httpGet"]["path"])["status"] == "ok"
    statuses = [chat(pod, bearer(cluster.key))[0] for pod in pods * 4]
    assert statuses == [200] * DAILY_LIMIT + [429] * (12 - DAILY_LIMIT)
    assert cluster.heard == ["Bearer sk-first"] * DAILY_LIMIT

    for pod in pods:
        pod.process.terminate()
    assert [pod.process.wait(20) for pod in pods] == [0] * 3
    cluster.store.kill()
    cluster.store.start()
    assert [chat(pod, bearer(cluster.key))[0] for pod in cluster.pods()] == [429] * 3


def test_updated_secrets_apply_without_a_restart(cluster, tmp_path):
    pods = cluster.pods()
    keys(tmp_path / "keys.toml", "revoke", "research")
    new = keys(tmp_path / "keys.toml", "create", "support")
    mount(cluster.paths["providers"], {"openai": "sk-second\n"})
    mount(cluster.paths["keys"], {"keys.toml": (tmp_path / "keys.toml").read_text()})
    # A malformed call shows whether its Tidegate key is accepted, without using any quota.
    until(lambda: all(chat(pod, bearer(cluster.key) | {"x-tidegate-profile": "none"})[0] == 401 for pod in pods))
    time.sleep(1)
    assert [chat(pod, bearer(new))[0] for pod in pods] == [200] * 3
    assert cluster.heard == ["Bearer sk-second"] * 3
