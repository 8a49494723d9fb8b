"""Follows docs/installing.md to the letter, outside the checkout. tools/package-check runs it."""

import json
import os
import pathlib
import re
import shutil
import subprocess

import pytest

ROOT = pathlib.Path(__file__).parents[2]
GUIDE = dict(section.split("\n", 1) for section in (ROOT / "docs/installing.md").read_text().split("\n## "))


def environment_of(name):
    return pathlib.Path(subprocess.check_output([ROOT / "tools/install-env", name], text=True).strip())


CACHE = environment_of("bazel").parents[1]


def shell(script, folder, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    anyone = {f"OMPI_ALLOW_RUN_AS_ROOT{end}": "1" for end in ("", "_CONFIRM")}
    path = f"{folder}/bin:{os.environ['PATH']}:{environment_of('openmpi')}/bin"
    environment = os.environ | anyone | {"PATH": path, "SLUICE_CACHE": str(CACHE)} | variables
    result = subprocess.run(["bash", "-euc", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def follow(title, folder, remote="", commands=None, **variables):
    """Writes the section's files, each of which starts with its name, and runs its commands or those given."""
    shutil.copy(ROOT / "examples/mlp.cc", folder)
    printed = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", GUIDE[title], re.DOTALL):
        if language == "sh":
            printed += shell(commands or text, folder, **variables)
        else:
            (folder / text.split()[1]).write_text(text.replace("/path/to/sluice", str(remote)))
    return printed


def install(title, folder):
    """The folder stands for both the checkout and the home. Returns the prefix."""
    script = re.findall(r"```sh\n(.*?)```", GUIDE[title], re.DOTALL)[0].replace("$HOME", str(folder))
    (folder / "tools").symlink_to(ROOT / "tools")
    (folder / "dist").symlink_to(ROOT / "dist")
    prefix = pathlib.Path(shell(script + 'echo "$SLUICE"', folder).splitlines()[-1])
    assert_main_job_learned(folder)
    return prefix


def assert_main_job_learned(folder):
    losses = [json.loads(line)["loss"] for line in (folder / "runs/tiny_gpt/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.7 * losses[0]


def assert_mlp_learned(printed):
    assert float(re.findall(r"step 100 loss (\S+)", printed)[0]) < 0.01


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Moved from where it was unpacked."""
    folder = tmp_path_factory.mktemp("archive")
    yield install("An archive", folder).rename(folder / "moved")
    shutil.rmtree(folder)


def test_the_archive_loads_only_its_own_libraries_and_the_c_library(archive, tmp_path):
    """The loader's own record, which also has what is loaded later."""
    job = f"{archive}/bin/sluice run {archive}/share/sluice/examples/tiny_gpt.yaml train.steps=2"
    shell(f"env -i LD_DEBUG=files LD_DEBUG_OUTPUT=loaded {job}", tmp_path)
    record = "".join(path.read_text() for path in tmp_path.glob("loaded.*"))
    loaded = {pathlib.Path(path).resolve() for path in re.findall(r"calling init: (/\S+)", record)}
    assert {"libtorch_cpu.so", "libuct_cma.so.0"} <= {path.name for path in loaded}
    outside = [path for path in loaded if not path.is_relative_to(archive)]
    assert not [path for path in outside if path.is_relative_to(CACHE)]
    assert not [path for path in outside if re.search("stdc|proto|grpc|ssl|absl|mkl|omp|libuc", path.name)]


def test_only_the_public_api_is_exported(archive, tmp_path):
    names = shell(f"nm -DC --defined-only --format=just-symbols {archive}/lib/libsluice.so", tmp_path).splitlines()
    headers = "".join(path.read_text() for path in (archive / "include").rglob("*.h"))
    assert any(name.startswith("sluice::Pipeline::Create(") for name in names)
    names.remove("ucm_set_global_opts")
    for name in names:
        owner = re.match(r"(?:(?:typeinfo|typeinfo name|vtable) for )?sluice::(\w+)", name)
        assert owner, name
        assert re.search(rf"\b{owner[1]}\b", headers), name
    assert not re.search(r'#include ["<](google|grpc|sluice/proto)', headers)


def test_a_cmake_project_trains_also_beside_another_protobuf(archive, tmp_path):
    assert_mlp_learned(follow("From CMake", tmp_path, SLUICE=archive))
    with (tmp_path / "CMakeLists.txt").open("a") as file:
        file.write(f"target_sources(mlp PRIVATE {ROOT}/tests/package/own_protobuf.cc)\n")
        file.write("target_link_libraries(mlp grpc++ grpc gpr absl_synchronization protobuf ssl crypto)\n")
        # Ahead of ours, so that its symbols would be the ones found.
        file.write("target_link_options(mlp PRIVATE -Wl,--no-as-needed -lgrpc++ -lprotobuf -lssl -lcrypto)\n")
    printed = shell("cmake --build build && mpirun -n 2 build/mlp", tmp_path)
    assert_mlp_learned(printed)
    assert len(re.findall(r"protobuf \d+ Value with its own OpenSSL", printed)) == 4
    version = shell("pkg-config --modversion grpc++", tmp_path).strip()
    assert printed.count(f"gRPC {version}\n") == 2


def test_an_older_libtorch_is_refused(tmp_path):
    for name, text in {
        "lib/libtorch_cpu.so": "",
        "include/torch/headeronly/version.h": "#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 9\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    printed = shell("! tools/bazel query @sluice_libtorch//:torch 2>&1", ROOT, SLUICE_LIBTORCH=tmp_path)
    assert "has no headers of LibTorch 2.11 or newer" in printed


def test_a_pkg_config_build_trains(archive, tmp_path):
    assert_mlp_learned(follow("From pkg-config", tmp_path, SLUICE=archive))


def test_the_conda_package_runs_the_main_job_and_serves_cmake(tmp_path):
    prefix = install("A conda package", tmp_path)
    version = shell(f"{prefix}/bin/sluice --version", tmp_path).split()[-1]
    assert list(prefix.glob(f"conda-meta/sluice-{version}-cpu*"))
    assert_mlp_learned(follow("From CMake", tmp_path, SLUICE=prefix))
    shutil.rmtree(prefix)


def test_a_bazel_project_trains(tmp_path):
    # A repository of the files as they are now, committed or not.
    remote, project = tmp_path / "remote", tmp_path / "project"
    (project / "bin").mkdir(parents=True)
    git = f"git --git-dir={remote}/.git --work-tree={ROOT} -c user.name=test -c user.email=test@localhost"
    shell(f"git init -q -b main {remote} && {git} add --all && {git} commit -qm sluice", ROOT)

    # A plain Bazel, with this machine's compiler.
    bazel = environment_of("bazel")
    faster = "--copt=-w --copt=--param=ggc-min-heapsize=1048576"
    options = f'"--disk_cache={CACHE}/disk" --incompatible_strict_action_env {faster}'
    (project / "bin/bazelrc").write_text(f"build {options}\n")
    (project / "bin/bazel").write_text(
        f'#!/bin/sh\nJAVA_HOME="{bazel}/lib/jvm" exec "{bazel}/bin/bazel-real" "--output_user_root={bazel}/share/bazel"'
        f' --bazelrc={project}/bin/bazelrc "$@"\n'
    )
    (project / "bin/bazel").chmod(0o755)
    try:
        if os.environ.get("SLUICE_SAMPLE_BUILD"):
            # The whole library takes GCC about nine minutes. These units have protos, LibTorch, gRPC and Highway.
            units = "@sluice//engine:pipeline @sluice//driver @sluice//nn/kernels/cpu:gemm"
            analyse = "bazel build --nobuild //:mlp @sluice//cli:sluice"
            # By default Bazel would compile all that the units depend on, too.
            compile_only = f"bazel build --output_groups=compilation_outputs {units}"
            follow("From Bazel", project, remote, f"{analyse} && {compile_only}")
            assert list(project.glob("bazel-bin/external/sluice/engine/_objs/pipeline/pipeline.*o"))
            return
        assert_mlp_learned(follow("From Bazel", project, remote))
        shell(f"bazel-bin/external/sluice/cli/sluice run {ROOT}/examples/tiny_gpt.yaml train.steps=30", project)
        assert_main_job_learned(project)
    finally:
        shell("bazel clean --expunge", project)
