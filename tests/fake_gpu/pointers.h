// Finds the pointers in a kernel's arguments by their type. Searching the bytes would also find stale addresses in the
// padding between the fields.

#ifndef SLUICE_TESTS_FAKE_GPU_POINTERS_H_
#define SLUICE_TESTS_FAKE_GPU_POINTERS_H_

#include <algorithm>
#include <iterator>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace sluice::fake_gpu {

// In the order of the fields, those of nested structs and of arrays of structs included.
template <typename Struct>
std::vector<const void*> PointersIn(const Struct& value) {
  std::vector<const void*> pointers;
  // Clang calls this as it would printf, for each field. The field comes last, and an array comes by its address.
  const auto visit = [&]<typename... Arguments>(std::string_view format, Arguments... arguments) {
    if constexpr (sizeof...(arguments) > 0) {
      const auto field = std::get<sizeof...(arguments) - 1>(std::tuple(arguments...));
      if constexpr (std::is_array_v<std::remove_pointer_t<decltype(field)>>) {
        for (const auto& element : *field) std::ranges::copy(PointersIn(element), std::back_inserter(pointers));
      } else if constexpr (std::is_pointer_v<decltype(field)>) {
        if (format.ends_with("= %p\n")) pointers.push_back(field);
      }
    }
  };
  __builtin_dump_struct(&value, visit);  // NOLINT(readability-redundant-parentheses): in what Clang expands it to.
  return pointers;
}

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_POINTERS_H_
