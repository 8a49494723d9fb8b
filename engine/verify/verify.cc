#include "sluice/engine/verify/verify.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/verify/reference.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

// The weights, loss and gradients of the pipeline under test. The tensors are defined only on rank 0.
struct Outcome {
  TensorsByName weights;
  MeanLoss loss;
};

// Takes `batch` forward and backward through the pipeline, and adds a named row to `report` for each gradient.
absl::StatusOr<Outcome> RunLayout(Pipeline& pipeline, const Batch& batch, VerifyReport& report) {
  Outcome outcome;
  // The weights are fetched first, since the pass changes buffers.
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    SLUICE_ASSIGN_OR_RETURN(outcome.weights[info.name], pipeline.FetchParameter(info.name));
  }
  const Group& replicas = *pipeline.groups().data;
  SLUICE_RETURN_IF_ERROR(pipeline.ForwardBackward(ShareOf(batch, replicas.rank(), replicas.size())));
  SLUICE_ASSIGN_OR_RETURN(const Losses losses, pipeline.FetchLosses());
  if (losses.total.loss.weight == 0) return BadInput("the batch has a weight of zero, so there is nothing to compare");
  outcome.loss.value = losses.total.loss.mean();
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    if (!info.trainable) continue;
    SLUICE_ASSIGN_OR_RETURN(outcome.loss.gradients[info.name], pipeline.FetchGradient(info.name));
    report.gradients.push_back({info.name});
  }
  report.schedule = pipeline.plan().layout.name;
  return outcome;
}

double Largest(const at::Tensor& tensor) { return tensor.numel() == 0 ? 0 : tensor.abs().max().item<double>(); }

// Eight times the epsilon of a 16-bit dtype.
double RoundingAllowance(at::ScalarType dtype) {
  return dtype == at::kBFloat16 ? 0x1p-4 : dtype == at::kHalf ? 0x1p-7 : 0;
}

void Compare(const MeanLoss& actual, const MeanLoss& expected, double tolerance, VerifyReport& report) {
  // The 0.01 allows some error in a loss that is near zero.
  report.loss = {"loss", std::abs(actual.value - expected.value), std::abs(expected.value),
                 tolerance * (std::abs(expected.value) + 0.01)};
  double overall = 0;
  for (const auto& [name, gradient] : expected.gradients) overall = std::max(overall, Largest(gradient));
  for (VerifyReport::Row& row : report.gradients) {
    const at::Tensor& gradient = expected.gradients.at(row.name);
    row.difference = Largest(actual.gradients.at(row.name).sub(gradient));
    row.largest = Largest(gradient);
    // An infinite gradient must not allow everything.
    row.allowed = std::isfinite(overall)
                      ? std::max(tolerance, RoundingAllowance(gradient.scalar_type())) * (row.largest + overall / 100)
                      : 0;
  }
}

// Gives every rank the figures of rank 0.
absl::Status Share(Session& session, VerifyReport& report) {
  std::vector<double*> figures = {&report.loss.difference, &report.loss.largest, &report.loss.allowed};
  for (VerifyReport::Row& row : report.gradients)
    figures.insert(figures.end(), {&row.difference, &row.largest, &row.allowed});
  std::string bytes;
  for (const double* figure : figures) {
    if (session.rank() == 0) bytes.append(reinterpret_cast<const char*>(figure), sizeof(double));
  }
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> all, session.AllGather(bytes));
  for (size_t i = 0; i < figures.size(); ++i) std::memcpy(figures[i], &all[0][i * sizeof(double)], sizeof(double));
  session.Idle();
  return absl::OkStatus();
}

// Compares `outcome` with the reference on rank 0, and gives all ranks the completed report.
absl::StatusOr<VerifyReport> Conclude(Session& session, const Model& model, const PipelineOptions& options,
                                      int64_t step, const Batch& batch, double tolerance, const Outcome& outcome,
                                      VerifyReport report) {
  if (session.rank() == 0) {
    const auto compare_on = [&](at::Device device) {
      return CatchExceptions([&] {
        Compare(outcome.loss,
                ReferenceLoss(session, model, outcome.weights, batch, options.seed, device, step, options.precision),
                tolerance, report);
        return absl::OkStatus();
      });
    };
    absl::Status status = compare_on(options.device);
    if (absl::IsResourceExhausted(status) && !options.device.is_cpu()) status = compare_on(at::kCPU);
    if (!status.ok()) return session.Fail(status);
  }
  SLUICE_RETURN_IF_ERROR(Share(session, report));
  return report;
}

}  // namespace

bool VerifyReport::ok() const { return loss.ok() && std::ranges::all_of(gradients, &Row::ok); }

std::string VerifyReport::ToString() const {
  int width = 4;
  for (const Row& row : gradients) width = std::max(width, static_cast<int>(row.name.size()));
  std::string text = absl::StrFormat("%-*s  %10s  %10s  %10s\n", width, "", "max value", "max error", "allowed");
  const auto append = [&](const Row& row) {
    absl::StrAppendFormat(&text, "%-*s  %10.2e  %10.2e  %10.2e%s\n", width, row.name, row.largest, row.difference,
                          row.allowed, row.ok() ? "" : "  MISMATCH");
  };
  append(loss);
  std::ranges::for_each(gradients, append);
  return absl::StrCat(text, std::ranges::count_if(gradients, &Row::ok), " of ",
                      Count(std::ssize(gradients), "gradient"), " match plain autograd, and the loss ",
                      loss.ok() ? "matches" : "does not", ". Schedule: ", schedule, ".\n");
}

absl::StatusOr<VerifyReport> Verify(Session& session, const Model& model, const PipelineOptions& options,
                                    const Batch& batch, double tolerance) {
  VerifyReport report{.loss = {"loss"}};
  PipelineOptions exact = options;
  exact.precision = at::kFloat;
  if (options.precision != at::kFloat) {
    // The known costs are for another precision.
    exact.profile.reset();
    exact.layout.device_memory.clear();
  }
  SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<Pipeline> pipeline, Pipeline::Create(session, model, exact));
  const absl::StatusOr<Outcome> outcome = RunLayout(*pipeline, batch, report);
  // After this barrier no rank needs its connections, so the pipeline is freed to make room for the reference.
  SLUICE_RETURN_IF_ERROR(session.AllGather("").status());
  pipeline.reset();
  SLUICE_RETURN_IF_ERROR(outcome.status());
  return Conclude(session, model, exact, /*step=*/0, batch, tolerance, *outcome, report);
}

absl::StatusOr<VerifyReport> Verify(Pipeline& pipeline, const Model& model, const Batch& batch, double tolerance) {
  VerifyReport report{.loss = {"loss"}};
  const absl::StatusOr<Outcome> outcome = RunLayout(pipeline, batch, report);
  SLUICE_RETURN_IF_ERROR(pipeline.ZeroGradients());
  SLUICE_RETURN_IF_ERROR(outcome.status());
  const PipelineOptions& options = pipeline.options();
  return Conclude(pipeline.session(), model, options, pipeline.steps(), batch,
                  std::max(tolerance, RoundingAllowance(options.precision)), *outcome, report);
}

}  // namespace sluice
