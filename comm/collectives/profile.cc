#include "sluice/comm/collectives/profile.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

int64_t BytesOf(const std::vector<at::Tensor>& tensors) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  return static_cast<int64_t>(bytes);
}

}  // namespace

absl::Status CommProfile::Measure(const Collective& operation, int ranks, at::Device device,
                                  absl::FunctionRef<absl::Status()> run) {
  BusyTimer timer(device);
  timer.Start();
  absl::Status status = run();
  timer.Stop();

  const Row fresh{.operation = operation.Name(),
                  .input = DescribeTensors(operation.inputs.empty() ? operation.outputs : operation.inputs),
                  .ranks = ranks,
                  .bytes = std::max(BytesOf(operation.inputs), BytesOf(operation.outputs))};
  const absl::MutexLock lock(mutex_);
  Entry& entry = entries_.try_emplace({fresh.operation, fresh.bytes, fresh.input, ranks}, fresh).first->second;
  ++entry.row.calls;
  entry.timers.push_back(std::move(timer));
  Collect(entry);
  return status;
}

void CommProfile::Collect(Entry& entry) {
  for (BusyTimer& timer : entry.timers) entry.row.time += timer.Take();
  std::erase_if(entry.timers, [](const BusyTimer& timer) { return timer.finished(); });
}

std::vector<CommProfile::Row> CommProfile::Rows() {
  const absl::MutexLock lock(mutex_);
  std::vector<Row> rows;
  for (auto& [key, entry] : entries_) {
    Collect(entry);
    rows.push_back(entry.row);
  }
  return rows;
}

std::string FormatProfile(const std::vector<CommProfile::Row>& rows) {
  std::string table = absl::StrFormat("%-22s %-26s %5s %10s %7s %10s %11s %8s\n", "operation", "input", "ranks", "size",
                                      "calls", "total ms", "us per call", "GB/s");
  for (const CommProfile::Row& row : rows) {
    const double microseconds = absl::ToDoubleMicroseconds(row.time / row.calls);
    const auto bytes = static_cast<double>(row.bytes);
    absl::StrAppendFormat(&table, "%-22s %-26s %5d %10s %7d %10.1f %11.2f %8.2f\n", row.operation, row.input, row.ranks,
                          FormatBytes(bytes), row.calls, absl::ToDoubleMilliseconds(row.time), microseconds,
                          microseconds > 0 ? bytes / microseconds / 1000 : 0);
  }
  return table;
}

}  // namespace sluice
