// One table of cases that covers every kernel, and the comparison of a case with its reference. The check at start-up,
// `sluice bench kernels` and the tests of every back end all run it.

#ifndef SLUICE_ENGINE_VERIFY_KERNEL_CASES_H_
#define SLUICE_ENGINE_VERIFY_KERNEL_CASES_H_

#include <functional>
#include <string>
#include <vector>

#include "sluice/engine/verify/kernel_operands.h"

namespace sluice {

struct KernelCase {
  // Makes the operands, and returns a function that runs the case on them. Both Prepare() and that function may throw.
  CaseRun Prepare(const CaseSetup& setup) const;

  // Runs the case with `setup` and with `reference`, and returns the worst error of any result as a multiple of what
  // rounding in the precision allows. Returns NaN if a result has a NaN.
  double ErrorOf(const CaseSetup& setup, const CaseSetup& reference) const;
  // Like the other ErrorOf(), against the reference in double precision on the CPU.
  double ErrorOf(const CaseSetup& setup) const;

  std::string name;
  std::function<CaseRun(Operands& operands, const CaseSizes& sizes)> make;
  // Whether the case's results must meet fp32's tolerance, whatever the precision.
  bool in_fp32 = false;
};

const std::vector<KernelCase>& KernelCases();

}  // namespace sluice

#endif  // SLUICE_ENGINE_VERIFY_KERNEL_CASES_H_
