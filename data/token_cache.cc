#include "sluice/data/token_cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <system_error>
#include <utility>

#include "sluice/base/hash.h"
#include "sluice/base/progress_meter.h"
#include "sluice/base/status.h"
#include "sluice/base/version.h"
#include "sluice/data/example.h"
#include "sluice/text/text_file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The version of the cache's format. Raise it when the file's layout changes, or when any input would get other ids.
constexpr uint64_t kFormat = 1;
constexpr size_t kFlushBytes = 1 << 20;

template <typename T>
std::string_view BytesOf(std::span<T> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

// Returns the byte offset of the records, which follow `numbers` int32 values and are aligned to 8 bytes.
int64_t RecordsStart(int64_t numbers) { return (numbers + 1) / 2 * 8; }

// Writes a cache file: the token ids and labels, then the records, then the summary. The records are collected in a
// scratch file until all tokens have been written.
class Writer {
 public:
  Writer(const Corpus& corpus, int64_t bytes)
      : corpus_(corpus), meter_("Tokenising " + corpus.files[0].path.filename().string(), bytes) {}

  absl::Status Write(const fs::path& path, const fs::path& scratch, uint64_t stamp) {
    SLUICE_ASSIGN_OR_RETURN(numbers_.file, OutputFile::Create(path));
    SLUICE_ASSIGN_OR_RETURN(records_.file, OutputFile::Create(scratch));
    for (; file_ < std::ssize(corpus_.files); ++file_)
      SLUICE_RETURN_IF_ERROR(corpus_.kind == Corpus::Kind::kText ? AddText() : AddRecords());
    numbers_.held.append(summary_.numbers % 2 * sizeof(int32_t), '\0');
    SLUICE_RETURN_IF_ERROR(numbers_.Flush());
    SLUICE_RETURN_IF_ERROR(records_.Flush());
    SLUICE_ASSIGN_OR_RETURN(const MappedFile records, MappedFile::Open(scratch));
    SLUICE_RETURN_IF_ERROR(numbers_.file.Append(records.bytes()));
    summary_.stamp = stamp;
    SLUICE_RETURN_IF_ERROR(numbers_.file.Append(BytesOf(std::span(&summary_, 1))));
    return numbers_.file.Sync();
  }

 private:
  struct Buffer {
    absl::Status Add(std::string_view bytes) {
      return (held += bytes).size() < kFlushBytes ? absl::OkStatus() : Flush();
    }
    absl::Status Flush() { return file.Append(std::exchange(held, {})); }

    OutputFile file;
    std::string held;
  };

  // Opens the tokenizer on first use, since lines that hold input_ids need none.
  absl::StatusOr<const ChatTokenizer*> OwnTokenizer() {
    if (!chat_tokenizer_) {
      SLUICE_ASSIGN_OR_RETURN(chat_tokenizer_, ChatTokenizer::Open(corpus_.tokenizer, corpus_.chat_template));
    }
    return &*chat_tokenizer_;
  }

  absl::Status Add(std::span<const int32_t> numbers) {
    if (const auto largest = std::ranges::max_element(numbers);
        largest != numbers.end() && *largest > summary_.largest) {
      summary_.largest = *largest;
      summary_.largest_file = file_;
      summary_.largest_line = line_;
    }
    summary_.numbers += std::ssize(numbers);
    return numbers_.Add(BytesOf(numbers));
  }

  absl::Status AddText() {
    SLUICE_ASSIGN_OR_RETURN(const ChatTokenizer* chat_tokenizer, OwnTokenizer());
    Tokenizer& tokenizer = chat_tokenizer->tokenizer();
    if (const std::optional<int32_t> end = chat_tokenizer->eos_token_id();
        end && file_ > 0 && tokenizer.suffix().empty())
      SLUICE_RETURN_IF_ERROR(Add({&*end, 1}));
    SLUICE_RETURN_IF_ERROR(Add(tokenizer.prefix()));
    std::string text;
    bool continues = false;
    const auto encode = [&](size_t length) {
      SLUICE_ASSIGN_OR_RETURN(const Tokenizer::Encoding encoding,
                              tokenizer.Encode(std::string_view(text).substr(0, length), {}, continues));
      continues = continues || length > 0;
      text.erase(0, length);
      return Add(encoding.ids);
    };
    SLUICE_RETURN_IF_ERROR(ForEachBlock(corpus_.files[file_].path, [&](std::string_view block, int64_t bytes) {
      meter_.Add(bytes);
      const size_t cut = Tokenizer::SafeCut(block);
      text += block;
      return cut == 0 ? absl::OkStatus() : encode(text.size() - block.size() + cut);
    }));
    SLUICE_RETURN_IF_ERROR(encode(text.size()));
    return Add(tokenizer.suffix());
  }

  absl::Status AddRecords() {
    const DataFile& file = corpus_.files[file_];
    return file.format->read(file.path, meter_, [&](int64_t number, std::string_view json) {
      line_ = number;
      return WithContext(AddRecord(json), absl::StrCat(file.path.string(), ":", number));
    });
  }

  absl::Status AddRecord(std::string_view line) {
    SLUICE_ASSIGN_OR_RETURN(const Example example, Example::Parse(line, [this] { return OwnTokenizer(); }));
    const auto targets = std::span(example.labels).subspan(example.labels.empty() ? 0 : 1);
    if (corpus_.kind == Corpus::Kind::kPacked) {
      if (!std::ranges::equal(targets, std::span(example.ids).last(targets.size())))
        return BadInput(
            "data.pack trains on every token, but this line masks some, such as a prompt; turn data.pack off");
      return Add(example.ids);
    }
    const auto trained = std::ranges::find_if(targets, [](int32_t label) { return label != kIgnoredLabel; });
    if (trained == targets.end()) {
      ++summary_.empty;
      return absl::OkStatus();
    }
    SLUICE_RETURN_IF_ERROR(Add(example.ids));
    SLUICE_RETURN_IF_ERROR(Add(example.labels));
    ++summary_.examples;
    summary_.longest = std::max(summary_.longest, std::ssize(example.ids));
    const TokenCache::Record record{summary_.numbers, line_, file_,
                                    static_cast<int32_t>(trained - targets.begin() + 1)};
    return records_.Add(BytesOf(std::span(&record, 1)));
  }

  const Corpus& corpus_;
  ProgressMeter meter_;
  std::optional<ChatTokenizer> chat_tokenizer_;
  Buffer numbers_;
  Buffer records_;
  TokenCache::Summary summary_ = {};
  int32_t file_ = 0;
  int64_t line_ = 0;
};

}  // namespace

absl::StatusOr<TokenCache> TokenCache::Open(const Corpus& corpus, const fs::path& folder) {
  std::vector<fs::path> inputs;
  uint64_t stamp = HashText(0, kVersion);
  for (const DataFile& file : corpus.files) {
    inputs.push_back(file.path);
    stamp = HashText(stamp, file.format->name);
  }
  inputs.push_back(corpus.chat_template);
  if (!corpus.tokenizer.empty())
    std::ranges::copy(ChatTokenizer::FilesIn(corpus.tokenizer), std::back_inserter(inputs));
  uint64_t name = HashNumber(kFormat, static_cast<uint64_t>(corpus.kind));
  int64_t bytes = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    struct stat info = {};
    stat(inputs[i].c_str(), &info);
    name = HashText(name, inputs[i].string());
    for (const int64_t number :
         {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec})
      stamp = HashNumber(stamp, number);
    bytes += i < corpus.files.size() ? info.st_size : 0;
  }
  const fs::path own = folder / absl::StrCat(absl::Hex(name, absl::kZeroPad16));
  const fs::path path = own / "tokens";
  if (absl::StatusOr<TokenCache> found = Read(path, stamp); found.ok()) return found;
  SLUICE_RETURN_IF_ERROR(WithContext(CreateFolder(own), "set data.cache to a folder that can be written"));
  SLUICE_ASSIGN_OR_RETURN(const FolderLock lock, FolderLock::Acquire(own, /*wait=*/true));
  if (absl::StatusOr<TokenCache> found = Read(path, stamp); found.ok()) return found;
  const absl::Status written = CreateAtomically(
      path, [&](const fs::path& partial) { return Writer(corpus, bytes).Write(partial, own / "records", stamp); });
  std::error_code ignored;
  remove(own / "records", ignored);
  return written.ok() ? Read(path, stamp) : written;
}

absl::StatusOr<TokenCache> TokenCache::Read(const fs::path& path, uint64_t stamp) {
  TokenCache cache;
  cache.path_ = path;
  SLUICE_ASSIGN_OR_RETURN(cache.file_, MappedFile::Open(path));
  const std::string_view bytes = cache.file_.bytes();
  Summary& summary = cache.summary_;
  if (bytes.size() >= sizeof(Summary))
    std::memcpy(&summary, bytes.data() + bytes.size() - sizeof(Summary), sizeof(Summary));
  if (summary.stamp != stamp ||
      bytes.size() != RecordsStart(summary.numbers) + summary.examples * sizeof(Record) + sizeof(Summary))
    return absl::DataLossError(path.string() + " is not the cache that was expected");
  return cache;
}

std::span<const int32_t> TokenCache::numbers() const {
  return {reinterpret_cast<const int32_t*>(file_.bytes().data()), static_cast<size_t>(summary_.numbers)};
}

std::span<const TokenCache::Record> TokenCache::records() const {
  return {reinterpret_cast<const Record*>(file_.bytes().data() + RecordsStart(summary_.numbers)),
          static_cast<size_t>(summary_.examples)};
}

}  // namespace sluice
