#include "sluice/trainer/report/tensorboard.h"

#include <bit>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "sluice/base/status.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/proto/events.pb.h"

namespace sluice {
namespace {

template <typename T>
std::string BytesOf(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string Checked(const std::string& bytes) {
  return bytes + BytesOf<uint32_t>(std::rotr(Crc32c(bytes), 15) + 0xa282ead8U);
}

// Returns the event as a TFRecord: its length and then its bytes, each followed by a checksum.
std::string Record(proto::BoardEvent& event) {
  event.set_seconds_since_1970(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string body = event.SerializeAsString();
  return Checked(BytesOf<uint64_t>(body.size())) + Checked(body);
}

}  // namespace

absl::Status TensorBoardReporter::StartAfter(int64_t step) {
  SLUICE_RETURN_IF_ERROR(CreateFolder(folder_));
  // TensorBoard reads event files in the order of their names, so the name holds the time.
  const int64_t now = absl::ToUnixMicros(absl::Now());
  SLUICE_ASSIGN_OR_RETURN(file_, OutputFile::Create(folder_ / absl::StrFormat("events.out.tfevents.%d.%06d",
                                                                              now / 1'000'000, now % 1'000'000)));
  proto::BoardEvent event;
  event.set_file_version("brain.Event:2");
  SLUICE_RETURN_IF_ERROR(file_.Append(Record(event)));
  event.set_step(step + 1);
  event.mutable_restart()->set_status(1);
  return file_.Append(Record(event));
}

absl::Status TensorBoardReporter::Report(const StepMetrics& metrics) {
  proto::BoardEvent event;
  event.set_step(metrics.result.step);
  const auto add = [&](const std::string& tag, double value) {
    proto::BoardEvent::Scalar& scalar = *event.mutable_scalars()->add_items();
    scalar.set_tag(tag);
    scalar.set_value(static_cast<float>(value));
  };
  add("train/loss", metrics.result.loss);
  add("train/grad_norm", metrics.result.grad_norm);
  add("train/lr", metrics.result.lr);
  add("train/tokens_per_s", metrics.TokensPerSecond());
  if (metrics.mfu) add("train/mfu", *metrics.mfu);
  for (const auto& [name, value] : metrics.result.metrics) add("metrics/" + name, value);
  for (const auto& [name, value] : metrics.held_out) add("eval/" + name, value);
  return file_.Append(Record(event));
}

}  // namespace sluice
