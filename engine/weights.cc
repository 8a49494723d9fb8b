#include "sluice/engine/weights.h"

#include <set>

#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/engine/export.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

absl::StatusOr<LoadReport> Match(const SafetensorsFile& file, const std::vector<ParameterInfo>& wanted,
                                 bool allow_missing) {
  LoadReport report;
  std::set<std::string> names;
  for (const ParameterInfo& info : wanted) {
    if (!names.insert(info.name).second) continue;
    const auto found = file.entries().find(info.name);
    if (found == file.entries().end()) {
      if (!info.buffer && !allow_missing) return BadInput(file.path().string(), ": lacks ", info.name);
      report.missing.push_back(info.name);
    } else if (const TensorInfo& stored = found->second.info; stored.shape != info.shape) {
      return BadInput(file.path().string(), ": ", info.name, " has shape [", absl::StrJoin(stored.shape, ", "),
                      "], but the model's is [", absl::StrJoin(info.shape, ", "), "]");
    } else if (at::isFloatingType(stored.dtype) != at::isFloatingType(info.dtype)) {
      return BadInput(file.path().string(), ": ", info.name, " is ", c10::toString(stored.dtype),
                      ", but the model's is ", c10::toString(info.dtype));
    }
  }
  for (const auto& [name, entry] : file.entries()) {
    if (!names.contains(name)) report.unused.push_back(name);
  }
  return report;
}

}  // namespace

absl::StatusOr<LoadReport> LoadWeights(Pipeline& pipeline, const std::filesystem::path& path, bool allow_missing) {
  Session& session = pipeline.session();
  const std::vector<ParameterInfo>& entries = pipeline.parameters().entries();
  const absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(path);
  absl::StatusOr<LoadReport> report = file.ok() ? Match(*file, entries, allow_missing) : file.status();
  SLUICE_RETURN_IF_ERROR(AllReduceStatus(session, report.status()));
  const absl::Status status = CatchExceptions([&] {
    for (const ParameterInfo& info : entries) {
      if (info.FirstLocal() == nullptr || !file->entries().contains(info.name)) continue;
      const at::Tensor whole = at::empty(info.shape, info.dtype);
      file->CopyTo(file->entries().at(info.name), whole);
      SLUICE_RETURN_IF_ERROR(pipeline.SetParameter(info.name, whole));
    }
    return absl::OkStatus();
  });
  if (!status.ok()) return session.Fail(status);
  return report;
}

absl::Status ExportWeights(Pipeline& pipeline, const std::filesystem::path& file) {
  std::vector<Export::Tensor> tensors;
  for (const ParameterInfo& info : pipeline.parameters().entries())
    tensors.push_back({{info.name, info.dtype, info.shape}, {info.name}});
  return Export{file, std::move(tensors)}.Write(pipeline);
}

absl::StatusOr<ParameterLoader> OpenWeights(const std::filesystem::path& path, const Model& model, LoadReport& report) {
  SLUICE_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(path));
  return CatchExceptions([&]() -> absl::StatusOr<ParameterLoader> {
    std::vector<ParameterInfo> wanted;
    for (const Parameter& parameter : model.DeclaredParameters()) {
      const ParameterSpec& spec = parameter.spec;
      wanted.push_back({.name = spec.name, .shape = spec.shape, .dtype = spec.dtype, .buffer = spec.buffer});
    }
    SLUICE_ASSIGN_OR_RETURN(report, Match(file, wanted, /*allow_missing=*/false));
    return [file](const ParameterInfo& info, const at::Tensor& destination) {
      if (file.entries().contains(info.name)) file.CopyTo(file.entries().at(info.name), destination);
      return absl::OkStatus();
    };
  });
}

}  // namespace sluice
