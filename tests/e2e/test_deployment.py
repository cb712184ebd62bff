"""The files in docker/ and the packages, against their schemas and against the real program."""

import re
import shutil
import sys
from pathlib import Path

import harness
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import PROGRAM, ROOT, TIMEOUT, Server, bearer, check, output

DOCKER = ROOT / "docker"
BUILD = Path(PROGRAM).parent


def packaged_program(name, *packages, folder_pattern="usr/*bin"):
    """The start of a command that runs a program from the first of `packages` that apt has.

    Installing the package would start a service, so it is only unpacked, in the build folder.
    """
    if shutil.which(name):
        return [name]
    if not shutil.which("apt-get"):
        pytest.skip(f"{name} is not installed")
    folder = BUILD / "unpacked" / name
    if not (folder / "done").exists():
        known = [each for each in packages if check("apt-cache", "madison", each)]
        assert known, f"apt has none of {packages}: run apt-get update"
        plan = check("apt-get", "install", "--simulate", "--no-install-recommends", known[0])
        folder.mkdir(parents=True, exist_ok=True)
        check("apt-get", "download", known[0], *re.findall(r"^Inst (\S+)", plan, re.M), cwd=folder)
        for archive in folder.glob("*.deb"):
            check("dpkg-deb", "--extract", archive, folder)
            archive.unlink()
        (folder / "done").touch()
    (program,) = folder.glob(f"{folder_pattern}/{name}")
    libraries = ":".join(sorted({str(one.parent) for one in folder.glob("**/lib*.so*")}))
    return ["env", f"LD_LIBRARY_PATH={libraries}", program]


def manifests(name):
    return list(yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text()))


@pytest.fixture(scope="module")
def promtool():
    return packaged_program("promtool", "promtool", "prometheus")


@pytest.mark.parametrize("name", ["deployment.yaml", "service.yaml", "autoscaling/autoscaler.yaml"])
def test_manifests_follow_the_schema_of_kubernetes(name):
    for manifest in manifests(name):
        kubernetes_validate.validate(manifest, "1.30", strict=True)
        manifest["spec"]["misspelt"] = 1
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest, "1.30", strict=True)


def test_compose_files_follow_the_schema_of_compose():
    checker = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert "ok" in check(*checker, DOCKER / "compose.yaml", DOCKER / "compose.cuda.yaml")


def test_prometheus_accepts_its_configuration(promtool):
    assert "SUCCESS" in check(*promtool, "check", "config", DOCKER / "prometheus.yml")


def test_every_variable_that_is_set_is_a_flag_of_serve():
    text = "".join(file.read_text() for file in DOCKER.rglob("*") if file.is_file())
    variables = set(re.findall(r"\bBITSIFT_(\w+)", text))
    flags = re.findall(r"^ +--([\w-]+)", output("serve", "--help"), re.M)
    assert variables - {flag.upper().replace("-", "_") for flag in flags} == {"MODEL"}


def test_the_deployment_answers_its_probes_and_feeds_its_autoscaler(tiny, promtool):
    pod = manifests("deployment.yaml")[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {each["name"]: each.get("value", "secret") for each in container["env"]}
    draining = float(env["BITSIFT_DRAIN_DELAY_SECONDS"]) + float(env["BITSIFT_GRACE_SECONDS"])
    assert draining < pod["terminationGracePeriodSeconds"]

    with Server("--drain-delay-seconds", 0, env=env | {"BITSIFT_MODEL": str(tiny)}) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = health_pb2.HealthCheckRequest(service=container[probe]["grpc"].get("service"))
            answer = health_pb2_grpc.HealthStub(server.channel).Check(request, timeout=TIMEOUT)
            assert answer.status == answer.SERVING, probe
        server.generate(prompt="Hi", max_tokens=4, metadata=bearer("secret"))
        status, metrics = server.get("/metrics", bearer("secret"))

    assert status == 200
    check(*promtool, "check", "metrics", input=metrics)
    for metric in manifests("autoscaling/autoscaler.yaml")[0]["spec"]["metrics"]:
        assert f"# TYPE {metric['pods']['metric']['name']} gauge\n" in metrics


def test_the_packages_hold_a_program_that_serves(tiny, tmp_path, monkeypatch):
    check("cpack", "-B", tmp_path, cwd=BUILD)
    (deb,) = tmp_path.glob("*.deb")
    assert re.search(r"ca-certificates.*libgrpc\+\+", check("dpkg-deb", "--field", deb, "Depends"))
    check("dpkg-deb", "--extract", deb, tmp_path / "deb")
    (tmp_path / "tar").mkdir()
    (tarball,) = tmp_path.glob("*.tar.gz")
    check("tar", "--extract", "--strip-components=1", "--file", tarball, cwd=tmp_path / "tar")

    for prefix in (tmp_path / "deb/usr", tmp_path / "tar"):
        (program,) = (prefix / "bin").iterdir()
        assert not list(prefix.rglob("*.a"))
        for runtime in re.findall(r"libcudart\S* => (\S+)", check("ldd", program)):
            assert Path(runtime).resolve().parent == prefix / "lib/bitsift"
        monkeypatch.setattr(harness, "PROGRAM", program)
        with Server(tiny) as server:
            assert len(server.generate(prompt="Hi", max_tokens=4, ignore_eos=True).token_ids) == 4


def test_the_gateway_routes_on_our_gauges_and_pods(tiny):
    (picker,) = manifests("gateway/endpoint-picker.yaml")
    (engine,) = picker["plugins"][-1]["parameters"]["engineConfigs"]
    with Server(tiny) as server:
        for gauge in ("queuedRequestsSpec", "runningRequestsSpec", "kvUsageSpec"):
            assert f"# TYPE {engine[gauge]} gauge" in server.get("/metrics")[1]
    (pool,) = manifests("gateway/inference-pool.yaml")
    (pod,) = (
        one["spec"]["template"] for one in manifests("deployment.yaml") if "template" in one["spec"]
    )
    assert pool["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert pool["spec"]["targetPorts"] == [{"number": ports["http"]}]
