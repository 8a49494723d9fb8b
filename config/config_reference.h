// Generates the reference documentation of the config keys.
#ifndef SLUICE_CONFIG_CONFIG_REFERENCE_H_
#define SLUICE_CONFIG_CONFIG_REFERENCE_H_

#include <string>

namespace sluice {

// Every key of the config, with its default and its meaning, as Markdown.
std::string ConfigReference();

}  // namespace sluice

#endif  // SLUICE_CONFIG_CONFIG_REFERENCE_H_
