#include "sluice/data/corpus.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "sluice/base/host.h"
#include "sluice/base/progress_meter.h"
#include "sluice/base/status.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Results = absl::StatusOr<std::vector<Tokenised>>;

// The input of one task, and the most of all tasks that are under way, unless there is only one.
constexpr size_t kTaskBytes = 1 << 18;
constexpr size_t kMostPendingBytes = 1 << 26;

int64_t SizeOf(const Corpus& corpus) {
  std::error_code ignored;
  int64_t bytes = 0;
  for (const DataFile& file : corpus.files) bytes += static_cast<int64_t>(file_size(file.path, ignored));
  return bytes;
}

class Tokeniser {
 public:
  Tokeniser(const Corpus& corpus, absl::FunctionRef<absl::Status(const Tokenised&)> take)
      : corpus_(corpus), take_(take), meter_("Tokenising " + corpus.files[0].path.filename().string(), SizeOf(corpus)) {
    for (int i = 0, count = CoreShare(1) + 1; i < count; ++i) workers_.emplace_back(*this);
  }

  absl::StatusOr<TokenisingReport> Run(const fs::path& scratch) {
    absl::Status read;
    for (int32_t file = 0; file < std::ssize(corpus_.files) && read.ok(); ++file)
      read = corpus_.kind == Corpus::Kind::kText ? AddText(file) : AddRecords(file, scratch);
    // The tasks come earlier in the data than where the reading stopped, so their errors go first.
    while (!pending_.empty() && failure_.ok()) Collect();
    SLUICE_RETURN_IF_ERROR(failure_);
    SLUICE_RETURN_IF_ERROR(read);
    TokenisingReport report;
    for (const Worker& worker : workers_) {
      if (!worker.tokenizer) continue;
      report.used_date = report.used_date || worker.tokenizer->used_date();
      report.changed_since_0_1 = report.changed_since_0_1 || worker.tokenizer->changed_since_0_1();
    }
    for (const auto& [field, column] : corpus_.options.columns) {
      const auto met = [&](const Worker& worker) { return worker.reader.columns().met().contains(Folded(column)); };
      if (field != "role" && field != "content" && std::ranges::none_of(workers_, met))
        report.missing_columns.push_back(column);
    }
    return report;
  }

 private:
  // What one task at a time works with.
  struct Worker {
    explicit Worker(Tokeniser& owner)
        : owner(owner), reader(owner.corpus_.options, [this] { return OwnTokenizer(); }) {}

    // Opens the tokenizer on first use, since records that hold input_ids need none.
    absl::StatusOr<const ChatTokenizer*> OwnTokenizer() {
      if (tokenizer) return &*tokenizer;
      std::call_once(owner.opened_, [&] {
        const Corpus& corpus = owner.corpus_;
        owner.original_ = ChatTokenizer::Open(corpus.tokenizer, corpus.chat_template,
                                              absl::FromCivil(corpus.date, absl::LocalTimeZone()));
      });
      SLUICE_RETURN_IF_ERROR(owner.original_.status());
      return &tokenizer.emplace(owner.original_->Clone());
    }

    Tokeniser& owner;
    std::optional<ChatTokenizer> tokenizer;
    ExampleReader reader;
  };

  template <typename Task>
  absl::Status Submit(size_t bytes, Task task) {
    while (failure_.ok() && !pending_.empty() &&
           (pending_.size() == workers_.size() || pending_bytes_ + bytes > kMostPendingBytes))
      Collect();
    SLUICE_RETURN_IF_ERROR(failure_);
    pending_bytes_ += bytes;
    pending_.emplace_back(
        bytes, std::async(std::launch::async, std::move(task), std::ref(workers_[submitted_++ % workers_.size()])));
    return absl::OkStatus();
  }

  void Collect() {
    const Results results = pending_.front().second.get();
    pending_bytes_ -= pending_.front().first;
    pending_.pop_front();
    failure_ = results.status();
    for (size_t i = 0; failure_.ok() && i < results->size(); ++i) failure_ = take_((*results)[i]);
  }

  absl::Status AddRecords(int32_t file, const fs::path& scratch) {
    const fs::path& path = corpus_.files[file].path;
    std::vector<Record> records;
    size_t bytes = 0;
    const auto submit = [&] {
      return Submit(std::exchange(bytes, 0),
                    [&path, file, own = std::exchange(records, {})](Worker& worker) mutable -> Results {
                      std::vector<Tokenised> results;
                      results.reserve(own.size());
                      for (Record& record : own) {
                        const RecordPlace place = record.place;
                        absl::StatusOr<std::vector<Example>> examples = worker.reader.Read(std::move(record));
                        if (!examples.ok()) return WithContext(examples.status(), place.In(path));
                        for (Example& example : *examples) results.push_back({std::move(example), file, place});
                      }
                      return results;
                    });
    };
    const auto take = [&](Record record) {
      if (record.bytes > 4 * kMaxRecordBytes) return BadInput(record.place.In(path), ": too large for an example");
      bytes += record.bytes + sizeof(Tokenised);
      records.push_back(std::move(record));
      return bytes < kTaskBytes ? absl::OkStatus() : submit();
    };
    const auto count_known = [&](const std::vector<std::string>& names) {
      return own_.reader.columns().CountKnown(names);
    };
    absl::Status read = corpus_.files[file].format->read(path, {take, count_known, meter_, scratch});
    SLUICE_RETURN_IF_ERROR(submit());
    return read;
  }

  absl::Status AddText(int32_t file) {
    SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* tokenizer, own_.OwnTokenizer());
    std::string text;
    bool continues = false;
    const auto submit = [&](size_t length, bool ends) {
      const bool separates = ends && file + 1 < std::ssize(corpus_.files);
      auto task = [file, ends, separates, starts = !std::exchange(continues, true),
                   piece = text.substr(0, length)](Worker& worker) -> Results {
        SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* own, worker.OwnTokenizer());
        SLUICE_ASSIGN_OR_RETURN(Tokenizer::Encoding encoding, own->EncodeText(piece, {}, starts, ends));
        const std::optional<int32_t> end = own->eos_token_id();
        if (separates && end && own->tokenizer().suffix().empty() && !own->EndsWithEos(piece))
          encoding.ids.push_back(*end);
        std::vector<Tokenised> results(1);
        results[0] = {
            {.ids = std::move(encoding.ids),
             .changed_since_0_1 = (starts && own->StartsWithBos(piece)) || (separates && own->EndsWithEos(piece))},
            file};
        return results;
      };
      text.erase(0, length);
      return Submit(length, std::move(task));
    };
    size_t wanted = kTaskBytes;
    SLUICE_RETURN_IF_ERROR(ForEachBlock(corpus_.files[file].path, [&](std::string_view block, int64_t bytes) {
      meter_.Add(bytes);
      text += block;
      if (text.size() < wanted) return absl::OkStatus();
      const size_t cut = tokenizer->tokenizer().FindCut(text, continues);
      wanted = cut == 0 ? 2 * text.size() : kTaskBytes;
      return cut == 0 ? absl::OkStatus() : submit(cut, /*ends=*/false);
    }));
    return submit(text.size(), /*ends=*/true);
  }

  const Corpus& corpus_;
  const absl::FunctionRef<absl::Status(const Tokenised&)> take_;
  ProgressMeter meter_;
  std::once_flag opened_;
  absl::StatusOr<ChatTokenizer> original_;
  // The reading thread's own worker, and those of the tasks, which take them in turn.
  Worker own_{*this};
  std::deque<Worker> workers_;
  size_t submitted_ = 0;
  size_t pending_bytes_ = 0;
  absl::Status failure_;
  // The tasks with their sizes. This is the last member, because destroying it waits for them.
  std::deque<std::pair<size_t, std::future<Results>>> pending_;
};

}  // namespace

absl::StatusOr<TokenisingReport> Tokenise(const Corpus& corpus, const fs::path& scratch,
                                          absl::FunctionRef<absl::Status(const Tokenised&)> take) {
  return Tokeniser(corpus, take).Run(scratch);
}

}  // namespace sluice
