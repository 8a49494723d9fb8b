workspace(name = "sluice")

load("//third_party:deps.bzl", "sluice_deps")

sluice_deps()
