#include "sluice/data/formats/database.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "duckdb.h"
#include "sluice/base/status.h"
#include "sluice/text/unicode.h"

namespace sluice {
namespace {

absl::Status ErrorOf(const char* message) {
  const std::string_view text = message == nullptr ? "it cannot be read" : message;
  return BadInput(absl::StrReplaceAll(text.substr(0, std::min(text.find("\n\n"), size_t{300})), {{"\n", " "}}));
}

// One column of a chunk of rows, or a part of such a column.
class Column {
 public:
  Column(std::string name, duckdb_vector vector)
      : name_(std::move(name)), data_(duckdb_vector_get_data(vector)), validity_(duckdb_vector_get_validity(vector)) {
    duckdb_logical_type type = duckdb_vector_get_column_type(vector);
    type_ = duckdb_get_type_id(type);
    if (type_ == DUCKDB_TYPE_LIST || type_ == DUCKDB_TYPE_MAP)
      children_.emplace_back("", duckdb_list_vector_get_child(vector));
    for (idx_t i = 0; type_ == DUCKDB_TYPE_STRUCT && i < duckdb_struct_type_child_count(type); ++i) {
      const std::unique_ptr<char, decltype(&duckdb_free)> child(duckdb_struct_type_child_name(type, i), duckdb_free);
      children_.emplace_back(child.get(), duckdb_struct_vector_get_child(vector, i));
    }
    duckdb_destroy_logical_type(&type);
  }

  static OrderedJson ObjectOf(const std::vector<Column>& columns, idx_t row, size_t& bytes) {
    OrderedJson::object_t object;
    object.reserve(columns.size());
    for (const Column& column : columns) object.emplace_back(column.name_, column.At(row, bytes));
    return object;
  }

 private:
  template <typename T>
  const T& As(idx_t row) const {
    return static_cast<const T*>(data_)[row];
  }

  OrderedJson At(idx_t row, size_t& bytes) const {
    bytes += sizeof(OrderedJson);
    if (!duckdb_validity_row_is_valid(validity_, row)) return nullptr;
    switch (type_) {
      case DUCKDB_TYPE_BOOLEAN:
        return As<bool>(row);
      case DUCKDB_TYPE_TINYINT:
        return As<int8_t>(row);
      case DUCKDB_TYPE_SMALLINT:
        return As<int16_t>(row);
      case DUCKDB_TYPE_INTEGER:
        return As<int32_t>(row);
      case DUCKDB_TYPE_BIGINT:
        return As<int64_t>(row);
      case DUCKDB_TYPE_UTINYINT:
        return As<uint8_t>(row);
      case DUCKDB_TYPE_USMALLINT:
        return As<uint16_t>(row);
      case DUCKDB_TYPE_UINTEGER:
        return As<uint32_t>(row);
      case DUCKDB_TYPE_UBIGINT:
        return As<uint64_t>(row);
      case DUCKDB_TYPE_FLOAT:
        return As<float>(row);
      case DUCKDB_TYPE_DOUBLE:
        return As<double>(row);
      case DUCKDB_TYPE_VARCHAR:
      case DUCKDB_TYPE_BLOB: {
        const auto& text = As<duckdb_string_t>(row).value;
        bytes += text.inlined.length;
        const std::string_view view(
            text.inlined.length <= sizeof(text.inlined.inlined) ? text.inlined.inlined : text.pointer.ptr,
            text.inlined.length);
        // Old Parquet files do not mark their strings as text.
        return type_ == DUCKDB_TYPE_VARCHAR || ValidUtf8Length(view) == view.size()
                   ? OrderedJson(view)
                   : OrderedJson{{"bytes", view.size()}};
      }
      case DUCKDB_TYPE_STRUCT:
        return ObjectOf(children_, row, bytes);
      case DUCKDB_TYPE_LIST:
      case DUCKDB_TYPE_MAP:
        return ListAt(row, bytes);
      default:
        return nullptr;
    }
  }

  // A map is stored as a list of keys and values.
  OrderedJson ListAt(idx_t row, size_t& bytes) const {
    const auto [offset, length] = As<duckdb_list_entry>(row);
    OrderedJson::array_t items;
    items.reserve(length);
    for (idx_t i = 0; i < length; ++i) items.push_back(children_[0].At(offset + i, bytes));
    if (type_ == DUCKDB_TYPE_LIST) return items;
    OrderedJson::object_t object;
    for (OrderedJson& item : items)
      object.emplace_back(item.front().is_string() ? item.front().get<std::string>() : ToText(item.front()),
                          std::move(item.back()));
    return object;
  }

  std::string name_;
  const void* data_;
  uint64_t* validity_;
  duckdb_type type_;
  std::vector<Column> children_;
};

}  // namespace

struct Database::Handles {
  Handles() = default;
  Handles(const Handles&) = delete;
  Handles& operator=(const Handles&) = delete;
  ~Handles() {
    duckdb_disconnect(&connection);
    duckdb_close(&database);
  }

  duckdb_database database = nullptr;
  duckdb_connection connection = nullptr;
};

absl::StatusOr<Database> Database::Open() {
  duckdb_config config = nullptr;
  duckdb_create_config(&config);
  const absl::Cleanup destroy = [&] { duckdb_destroy_config(&config); };
  for (const auto& [key, value] :
       {std::pair("autoinstall_known_extensions", "false"), std::pair("autoload_known_extensions", "false"),
        std::pair("enable_object_cache", "true"), std::pair("threads", "1"), std::pair("temp_directory", "")}) {
    if (duckdb_set_config(config, key, value) != DuckDBSuccess)
      return absl::InternalError(absl::StrCat("DuckDB has no setting ", key));
  }
  Database result;
  Handles& handles = *(result.handles_ = std::make_shared<Handles>());
  if (duckdb_open_ext(nullptr, &handles.database, config, nullptr) != DuckDBSuccess ||
      duckdb_connect(handles.database, &handles.connection) != DuckDBSuccess)
    return absl::InternalError("cannot start DuckDB");
  return result;
}

absl::Status Database::Query(const std::string& sql, const std::filesystem::path& file, RowHandler handle) const {
  duckdb_prepared_statement statement = nullptr;
  duckdb_result result = {};
  const absl::Cleanup destroy = [&] {
    duckdb_destroy_result(&result);
    duckdb_destroy_prepare(&statement);
  };
  if (duckdb_prepare(handles_->connection, sql.c_str(), &statement) != DuckDBSuccess)
    return ErrorOf(duckdb_prepare_error(statement));
  // DuckDB takes a path for a glob, and one that is not absolute perhaps for a URL.
  std::error_code ignored;
  duckdb_bind_varchar(
      statement, 1,
      absl::StrReplaceAll(absolute(file, ignored).string(), {{"[", "[[]"}, {"*", "[*]"}, {"?", "[?]"}}).c_str());
  if (duckdb_execute_prepared_streaming(statement, &result) != DuckDBSuccess)
    return ErrorOf(duckdb_result_error(&result));
  while (duckdb_data_chunk chunk = duckdb_stream_fetch_chunk(result)) {
    const absl::Cleanup release = [&] { duckdb_destroy_data_chunk(&chunk); };
    std::vector<Column> columns;
    columns.reserve(duckdb_data_chunk_get_column_count(chunk));
    for (idx_t i = 0; i < duckdb_data_chunk_get_column_count(chunk); ++i)
      columns.emplace_back(duckdb_column_name(&result, i), duckdb_data_chunk_get_vector(chunk, i));
    for (idx_t row = 0; row < duckdb_data_chunk_get_size(chunk); ++row) {
      size_t bytes = 0;
      OrderedJson object = Column::ObjectOf(columns, row, bytes);
      SLUICE_RETURN_IF_ERROR(handle(std::move(object), bytes));
    }
  }
  const char* error = duckdb_result_error(&result);
  return error == nullptr ? absl::OkStatus() : ErrorOf(error);
}

}  // namespace sluice
