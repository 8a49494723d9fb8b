#include "sluice/data/token_cache.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <system_error>
#include <utility>

#include "absl/crc/crc32c.h"
#include "sluice/base/hash.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/version.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The version of the cache's format. Raise it when the file's layout changes, or when any input would get other ids.
constexpr uint64_t kFormat = 2;
constexpr size_t kFlushBytes = 1 << 20;
constexpr size_t kMostNotes = 20;

template <typename T>
std::string_view BytesOf(std::span<T> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

// Returns the byte offset of the entries, which follow `numbers` int32 values and are aligned to 8 bytes.
int64_t EntriesStart(int64_t numbers) { return (numbers + 1) / 2 * 8; }

// Writes a cache file: the token ids and labels, the entries, the remarks and the summary. The entries are collected in
// a scratch file until all tokens have been written.
class Writer {
 public:
  explicit Writer(const Corpus& corpus) : corpus_(corpus) {}

  absl::Status Write(const fs::path& path, const fs::path& scratch, uint64_t stamp) {
    SLUICE_RETURN_IF_ERROR(CreateFolder(scratch));
    SLUICE_ASSIGN_OR_RETURN(output_.file, OutputFile::Create(path));
    SLUICE_ASSIGN_OR_RETURN(entries_.file, OutputFile::Create(scratch / "entries"));
    SLUICE_ASSIGN_OR_RETURN(const TokenisingReport report,
                            Tokenise(corpus_, scratch / "table", [this](const Tokenised& each) { return Add(each); }));
    output_.held.append(summary_.numbers % 2 * sizeof(int32_t), '\0');
    SLUICE_RETURN_IF_ERROR(entries_.Flush());
    SLUICE_ASSIGN_OR_RETURN(const InputFile entries, InputFile::Open(scratch / "entries"));
    for (int64_t offset = 0; offset < entries.version().size; offset += kFlushBytes) {
      SLUICE_ASSIGN_OR_RETURN(const std::string block, entries.Read(offset, kFlushBytes));
      SLUICE_RETURN_IF_ERROR(output_.Add(block));
    }
    const std::string remarks = RemarksAsJson(report);
    summary_.stamp = stamp;
    summary_.remarks_bytes = std::ssize(remarks);
    summary_.checksum = static_cast<uint32_t>(checksum_);
    absl::StrAppend(&output_.held, remarks, BytesOf(std::span(&summary_, 1)));
    SLUICE_RETURN_IF_ERROR(output_.Flush());
    return output_.file.Sync();
  }

 private:
  struct Buffer {
    absl::Status Add(std::string_view bytes) {
      if (held.size() + bytes.size() >= kFlushBytes) SLUICE_RETURN_IF_ERROR(Flush());
      if (bytes.size() >= kFlushBytes) return file.Append(bytes);
      held += bytes;
      return absl::OkStatus();
    }
    absl::Status Flush() {
      const absl::Status written = file.Append(held);
      held.clear();
      return written;
    }

    OutputFile file;
    std::string held;
  };

  struct Note {
    std::string first;
    int64_t count = 0;
  };

  absl::Status AddNumbers(std::span<const int32_t> numbers, const Tokenised& origin) {
    if (const auto largest = std::ranges::max_element(numbers);
        largest != numbers.end() && *largest > summary_.largest) {
      summary_.largest = *largest;
      summary_.largest_file = origin.file;
      summary_.largest_place = origin.place;
    }
    summary_.numbers += std::ssize(numbers);
    checksum_ = absl::ExtendCrc32c(checksum_, BytesOf(numbers));
    return output_.Add(BytesOf(numbers));
  }

  absl::Status Add(const Tokenised& tokenised) {
    const Example& example = tokenised.example;
    const auto where = [&] { return tokenised.place.In(corpus_.files[tokenised.file].path); };
    for (const std::string& text : std::set(example.notes.begin(), example.notes.end())) {
      const std::string& key =
          notes_.size() < kMostNotes || notes_.contains(text) ? text : "and there are warnings of more kinds";
      if (Note& note = notes_[key]; note.count++ == 0) note.first = where();
    }
    remarks_.has_chats = remarks_.has_chats || example.is_chat;
    remarks_.changed_since_0_1 = remarks_.changed_since_0_1 || example.changed_since_0_1;
    remarks_.stops.insert(example.stops.begin(), example.stops.end());
    const auto targets = std::span(example.labels).subspan(example.labels.empty() ? 0 : 1);
    if (corpus_.kind != Corpus::Kind::kExamples) {
      if (std::ranges::equal(targets, std::span(example.ids).last(targets.size())))
        return AddNumbers(example.ids, tokenised);
      return BadInput(where(),
                      ": data.pack trains on every token, but this example masks some, such as a prompt; turn "
                      "data.pack off, or set data.train_on to all");
    }
    const auto trained = std::ranges::find_if(targets, [](int32_t label) { return label != kIgnoredLabel; });
    if (trained == targets.end()) {
      ++summary_.empty;
      return absl::OkStatus();
    }
    SLUICE_RETURN_IF_ERROR(AddNumbers(example.ids, tokenised));
    SLUICE_RETURN_IF_ERROR(AddNumbers(example.labels, tokenised));
    checksum_ = absl::ExtendCrc32c(checksum_, BytesOf(std::span(&summary_.numbers, 1)));
    ++summary_.examples;
    summary_.longest = std::max(summary_.longest, std::ssize(example.ids));
    const TokenCache::Entry entry{summary_.numbers, tokenised.place, tokenised.file,
                                  static_cast<int32_t>(trained - targets.begin() + 1)};
    return entries_.Add(BytesOf(std::span(&entry, 1)));
  }

  std::string RemarksAsJson(const TokenisingReport& report) {
    for (const auto& [text, note] : notes_)
      remarks_.notes.push_back(
          absl::StrCat(note.first, note.count == 1 ? "" : absl::StrCat(" and ", note.count - 1, " more"), ": ", text));
    for (const std::string& column : report.missing_columns)
      remarks_.notes.push_back(
          absl::StrCat(corpus_.files[0].path.string(), ": no example has the column \"", column, "\" of data.columns"));
    return ToText(Json{{"notes", remarks_.notes},
                       {"has_chats", remarks_.has_chats},
                       {"stops", remarks_.stops},
                       {"date", report.used_date ? absl::FormatCivilTime(corpus_.date) : ""},
                       {"changed", remarks_.changed_since_0_1 || report.changed_since_0_1}});
  }

  const Corpus& corpus_;
  Buffer output_;
  Buffer entries_;
  TokenCache::Summary summary_ = {};
  TokenCache::Remarks remarks_;
  std::map<std::string, Note> notes_;
  absl::crc32c_t checksum_{0};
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
  const ExampleOptions& options = corpus.options;
  uint64_t name = HashText(kFormat, ToText(Json{corpus.kind, options.columns, options.ignored, options.train_on,
                                                options.strict, options.pairs}));
  for (const fs::path& input : inputs) {
    struct stat info = {};
    stat(input.c_str(), &info);
    name = HashText(name, input.string());
    for (const int64_t number :
         {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec})
      stamp = HashNumber(stamp, number);
  }
  const fs::path own = folder / absl::StrCat(absl::Hex(name, absl::kZeroPad16));
  const fs::path path = own / "tokens";
  if (absl::StatusOr<TokenCache> found = Read(path, stamp, corpus.date); found.ok()) return found;
  SLUICE_RETURN_IF_ERROR(WithContext(CreateFolder(own), "set data.cache to a folder that can be written"));
  SLUICE_ASSIGN_OR_RETURN(const FolderLock lock, FolderLock::Acquire(own, /*wait=*/true));
  if (absl::StatusOr<TokenCache> found = Read(path, stamp, corpus.date); found.ok()) return found;
  const fs::path scratch = PartialPath(own / "scratch");
  const absl::Status written =
      CreateAtomically(path, [&](const fs::path& partial) { return Writer(corpus).Write(partial, scratch, stamp); });
  std::error_code ignored;
  remove_all(scratch, ignored);
  return written.ok() ? Read(path, stamp, corpus.date) : written;
}

absl::StatusOr<TokenCache> TokenCache::Read(const fs::path& path, uint64_t stamp, absl::CivilDay date) {
  TokenCache cache;
  cache.path_ = path;
  SLUICE_ASSIGN_OR_RETURN(cache.file_, MappedFile::Open(path));
  const std::string_view bytes = cache.file_.bytes();
  Summary& summary = cache.summary_;
  if (bytes.size() >= sizeof(Summary))
    std::memcpy(&summary, bytes.data() + bytes.size() - sizeof(Summary), sizeof(Summary));
  absl::Status stale = absl::DataLossError(path.string() + " is not the cache that was expected");
  const size_t entries_end = EntriesStart(summary.numbers) + summary.examples * sizeof(Entry);
  if (summary.stamp != stamp || bytes.size() != entries_end + summary.remarks_bytes + sizeof(Summary)) return stale;
  SLUICE_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(bytes.substr(entries_end, summary.remarks_bytes)));
  const Remarks& remarks =
      cache.remarks_ = {json.at("notes"), json.at("has_chats"), json.at("stops"), json.at("date"), json.at("changed")};
  if (!remarks.date.empty() && remarks.date != absl::FormatCivilTime(date)) return stale;
  return cache;
}

std::span<const int32_t> TokenCache::numbers() const {
  return {reinterpret_cast<const int32_t*>(file_.bytes().data()), static_cast<size_t>(summary_.numbers)};
}

std::span<const TokenCache::Entry> TokenCache::entries() const {
  return {reinterpret_cast<const Entry*>(file_.bytes().data() + EntriesStart(summary_.numbers)),
          static_cast<size_t>(summary_.examples)};
}

}  // namespace sluice
