# For rattler-build. `tools/package --conda` runs it.
context:
  device: ${{ env.get("SLUICE_DEVICE", default="cpu") }}
  libtorch: ${{ env.get("SLUICE_LIBTORCH", default="") }}
  # Only the plain CPU build is against conda-forge's LibTorch. The others carry their libraries, as the archive does.
  form: ${{ "bare" if device == "cpu" and libtorch == "" else "bundled" }}

package:
  name: sluice
  version: 0.1.0

source:
  path: ..

build:
  string: ${{ device }}_${{ form }}_0
  script:
    env:
      SLUICE_CACHE: ${{ env.get("SLUICE_CACHE", default=env.get("HOME") ~ "/.cache/sluice") }}
      SLUICE_LIBTORCH: ${{ libtorch }}
    content: |
      trap 'tools/bazel clean --expunge' EXIT
      tools/bazel run --config=${{ device }} //package:install -- --form=${{ form }} --output="$PREFIX"
  dynamic_linking:
    # Its search paths are already relative.
    binary_relocation: false
  prefix_detection:
    ignore: true

requirements:
  # As in third_party/envs. Each of them asks for itself at run time.
  host:
    - if: form == "bare"
      then:
        - libabseil 20260526.0.*
        - libcurl 8.23.*
        - libduckdb-devel 0.10.3.*
        - libgrpc 1.83.1.*
        - libhwy 1.4.*
        - libprotobuf 7.35.1.*
        - libtorch 2.14.1.* cpu_mkl*
        - libutf8proc 2.11.*
        - pcre2 10.47.*
        - ucx 1.22.*
        - yaml-cpp 0.8.*
        - zlib 1.3.*
        - zstd 1.5.*
  run:
    - __glibc >=2.28
    - if: form == "bare"
      then:
        - libduckdb 0.10.3.*
        - libstdcxx >=15
        # LibTorch keeps its binary interface only within a release.
        - libtorch 2.14.1.* cpu_mkl*
        - ucx >=1.22,<2

tests:
  - script: sluice run "$PREFIX/share/sluice/examples/tiny_gpt.yaml" train.steps=2 train.device=cpu output=out

about:
  license: Apache-2.0
  license_file: LICENSE
  summary: A pipeline-parallel training engine
