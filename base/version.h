// Sluice's version number.
#ifndef SLUICE_BASE_VERSION_H_
#define SLUICE_BASE_VERSION_H_

namespace sluice {

inline constexpr char kVersion[] = "0.1.0";

}  // namespace sluice

#endif  // SLUICE_BASE_VERSION_H_
