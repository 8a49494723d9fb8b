// Limits the time and memory that one rendering of a template may take.

#ifndef SLUICE_TEXT_JINJA_BUDGET_H_
#define SLUICE_TEXT_JINJA_BUDGET_H_

#include <cstdint>
#include <string>
#include <utility>

namespace sluice::jinja {

// Ends the rendering by throwing std::runtime_error. Every function of this folder reports errors so.
[[noreturn]] void Refuse(const std::string& message);

// While a Budget exists, Spend() and Charge refuse work beyond it on this thread.
class Budget {
 public:
  Budget(int64_t steps, int64_t bytes);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

// Counts steps, each of which stands for some tens of nanoseconds.
void Spend(int64_t steps = 1);
// Counts the steps that copying or searching `bytes` bytes takes.
inline void SpendOnBytes(size_t bytes) { Spend(1 + static_cast<int64_t>(bytes / 32)); }

// Memory that counts against the budget for as long as its owner lives.
class Charge {
 public:
  explicit Charge(size_t bytes = 0) { Add(bytes); }
  Charge(const Charge& other) : Charge(other.bytes_) {}
  Charge(Charge&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  Charge& operator=(Charge other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Charge();

  // Call this before allocating.
  void Add(size_t bytes);

 private:
  size_t bytes_ = 0;
};

}  // namespace sluice::jinja

#endif  // SLUICE_TEXT_JINJA_BUDGET_H_
